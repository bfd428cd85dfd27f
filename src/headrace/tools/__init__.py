"""What the commands `conformance`, `quality` and `plan` compute."""
