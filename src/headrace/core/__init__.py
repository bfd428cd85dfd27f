"""Plain data and small helpers that every layer shares."""
