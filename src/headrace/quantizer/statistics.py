"""What the methods need to know of a matrix's inputs."""

from dataclasses import dataclass

import numpy as np

from headrace.loading.op_runner import tamed
from headrace.weights.floats import Floats

_PROBE_TOKENS = 1024


@dataclass(frozen=True)
class Statistics:
    energies: Floats  # each input's sum of squares
    peaks: Floats
    probe: Floats  # a few of the tokens
    num_tokens: int
    hessian: Floats | None  # the sums of each pair of inputs' products

    @classmethod
    def of(cls, inputs: Floats, *, with_hessian: bool) -> "Statistics":
        calm = tamed(inputs)
        return cls(
            energies=np.einsum("ti,ti->i", calm, calm),
            peaks=np.maximum(inputs.max(axis=0), -inputs.min(axis=0)),
            probe=calm[:: -(-len(inputs) // _PROBE_TOKENS)].copy(),
            num_tokens=len(inputs),
            hessian=calm.T @ calm if with_hessian else None,
        )

    @property
    def sizes(self) -> Floats:
        """Each input's typical size. One that the sample never woke may still matter to other text."""
        return np.asarray(np.sqrt(self.energies + 0.01 * np.median(self.energies) + 1e-30))
