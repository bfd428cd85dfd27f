"""Turns the bytes of images, video and sound into arrays."""
