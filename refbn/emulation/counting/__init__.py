"""The models that read a token for each row: the constructions that count, and their base."""
