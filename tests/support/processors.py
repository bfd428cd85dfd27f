"""Logits processors that an engine's process can import."""


class Counting:
    """Writes a, b, c and so on, by a count of its own."""

    def __init__(self):
        self.token = 96

    def __call__(self, output_ids, logits):
        self.token += 1
        logits[self.token] = 1e9
        return logits


def explode(output_ids, logits):
    if len(output_ids) == 2:
        raise ValueError("boom")
    return logits
