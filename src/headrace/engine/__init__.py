"""Loading, the step loop, and `LLM`."""
