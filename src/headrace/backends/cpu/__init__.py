"""The native back end, built from csrc/."""
