"""HEADRACE_FUZZ_ROUNDS=100 makes each fuzzer a campaign of 100 times the cases, under hypothesis with a fresh seed."""

import os

from hypothesis import settings

NUM_ROUNDS = int(os.environ.get("HEADRACE_FUZZ_ROUNDS", 1))


def campaign(num_examples, **others):
    return settings(max_examples=num_examples * NUM_ROUNDS, derandomize=NUM_ROUNDS == 1, **others)
