"""The checks of attention. reference.py has the right answers, and check.py joins the parts."""
