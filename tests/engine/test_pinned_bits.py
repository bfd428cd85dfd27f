"""Tokens and logprobs keep their bits from one commit to the next, and on every processor.

A failure here means that results have changed. If that is intended, raise `_NUMERICS_REVISION`, record the new
revision as support/pinned.py describes, and delete the old one's file.
"""

import numpy as np
import pytest
from support import pinned, seeded

from headrace.backends.cpu import _native
from headrace.loading.prepare import _NUMERICS_REVISION

RECORDED = pinned.recorded(_NUMERICS_REVISION)


def test_this_revision_has_digests_of_its_own_for_each_case():
    assert RECORDED.keys() == pinned.CASES.keys(), f"In tests/, run: python -m support.pinned {_NUMERICS_REVISION}"
    assert len(set(RECORDED.values())) == len(RECORDED)  # or else some case's setting has no effect


@pytest.mark.parametrize("name", pinned.CASES)
def test_results_have_the_recorded_bits(name, tmp_path):
    assert pinned.digests_of(name, tmp_path) == RECORDED[name]


@pytest.mark.parametrize("name", ["int4-qwen3_next", "gguf-Q4_K"])
@pytest.mark.parametrize("isa", _native.supported_isas()[1:])
def test_the_other_instruction_sets_give_them_too(isa, name, tmp_path, monkeypatch):
    """To run every case on one of them, set HEADRACE_ISA."""
    monkeypatch.setenv("HEADRACE_ISA", isa)
    assert pinned.digests_of(name, tmp_path) == RECORDED[name]


@pytest.mark.parametrize("changed", [False, True])
def test_the_digests_notice_the_last_bit_of_one_weight(changed, tmp_path):
    tensors = seeded.tensors_of(pinned.LLAMA)
    tensors["model.norm.weight"].view(np.uint32)[0] ^= changed
    with pinned.load(seeded.write_checkpoint(tmp_path, pinned.LLAMA, tensors)) as llm:
        assert (" ".join(pinned.generating(llm)) != RECORDED["llama"]) == changed
