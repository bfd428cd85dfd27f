"""Checkpoints that GPTQ, AWQ, AutoRound, FP8, ModelOpt or compressed-tensors have quantised."""
