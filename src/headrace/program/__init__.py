"""A model as a flat list of ops."""
