"""The inputs that a check of attention tries."""
