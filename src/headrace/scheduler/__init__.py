"""Decides what each step computes. It knows no device, tokenizer or model."""
