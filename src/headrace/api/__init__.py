"""The Python interface: `LLM`, `AsyncLLM` and `LLMEngine`. None has a step loop of its own."""
