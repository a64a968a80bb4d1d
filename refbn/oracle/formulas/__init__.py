"""The typical error of any formula, measured by running its reference with rounding noise.

noise.py is the model of rounding, and the three in_*.py files apply it to each operation of a
library. measuring.py turns the noisy runs into limits, and assertion.py holds a kernel to them.
"""
