"""The model that is told no edges, and averages over every set of parents."""
