"""Text in, text out: prompts become requests, and the engine's updates become results."""
