"""From a checkpoint's files to a program, its weights and its tokenizer."""
