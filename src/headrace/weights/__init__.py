"""Checkpoint files, and the numbers in them."""
