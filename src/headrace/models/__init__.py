"""The model families, each a function that builds a program."""
