"""Each op's slow, obvious NumPy twin."""
