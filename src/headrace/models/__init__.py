"""The model families. Each file declares its own in FAMILIES, and nothing outside this package names one."""
