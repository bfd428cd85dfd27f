"""Which instruction set's kernels are chosen, and the self-check of those that have never run on hardware."""

from types import SimpleNamespace

import pytest

from headrace.backends.cpu import _native, instruction_sets
from headrace.backends.cpu.instruction_sets import choose_isa, passes_self_check
from headrace.core.errors import OptionError


@pytest.fixture
def processor(monkeypatch):
    """Pretends to be an Arm processor on which the kernels of some sets are wrong."""

    def pretend(wrong):
        native = SimpleNamespace(
            supported_isas=lambda: ["i8mm", "neon", "portable"],
            digest_kernels=lambda isa, thorough: ["norm 1", f"format multiply_groups {isa in wrong}"],
        )
        monkeypatch.setattr(instruction_sets, "_native", native)

    monkeypatch.delenv("HEADRACE_ISA", raising=False)
    passes_self_check.cache_clear()
    yield pretend
    passes_self_check.cache_clear()


@pytest.mark.parametrize("isa", _native.supported_isas())
def test_this_processors_sets_pass_the_self_check(isa):
    assert passes_self_check(isa)


@pytest.mark.parametrize(("wrong", "chosen"), [([], "i8mm"), (["i8mm"], "neon"), (["i8mm", "neon"], "portable")])
def test_a_set_that_fails_gives_way_with_one_warning(processor, caplog, wrong, chosen):
    processor(wrong)
    assert [choose_isa(), choose_isa()] == [chosen, chosen]
    assert [record.args for record in caplog.records] == [(isa, "format multiply_groups") for isa in wrong]


def test_a_forced_set_is_checked_too(processor, monkeypatch):
    processor(["neon"])
    monkeypatch.setenv("HEADRACE_ISA", "neon")
    assert choose_isa() == "portable"


def test_a_set_that_the_processor_lacks_is_refused_by_name(processor, monkeypatch):
    processor([])
    monkeypatch.setenv("HEADRACE_ISA", "amx")
    with pytest.raises(OptionError, match=r"HEADRACE_ISA.*i8mm.*amx"):
        choose_isa()
