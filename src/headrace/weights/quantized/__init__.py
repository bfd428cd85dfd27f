"""Checkpoints that GPTQ, AWQ, FP8 or compressed-tensors have quantised."""
