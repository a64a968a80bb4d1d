"""What a column of a table means: states, numbers or dates, its bins, and its gaps."""
