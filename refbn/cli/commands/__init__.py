"""A file for each command. It has add_arguments and run, and its docstring is the help."""
