"""How far rounding may move each result of attention: at worst, and typically."""
