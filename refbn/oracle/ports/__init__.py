"""A port of a published model, judged one block at a time."""
