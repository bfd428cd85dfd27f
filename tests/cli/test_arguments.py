"""vLLM's forms of flags, and what an unknown one is told."""

import json

import pytest
from support.commands import headrace

from headrace import OptionError
from headrace.cli.arguments import rewrite
from headrace.core.checks import closest

KNOWN = ["port", "max-model-len", "max-num-seqs", "tensor-parallel-size", "context-parallel-size", "enable-lora"]


def test_dotted_flags_join_each_other_and_the_whole_flag():
    given = ["serve", "m", "--hf_overrides", '{"a": {"x": 1}}', "--hf-overrides.a.b_c", "32k", "--port", "1"]
    given += ["--hf-overrides.d=yarn", "--hf-overrides.e+", "p,q", "--hf-overrides.f", "-0.5", "--hf-token"]
    *others, joined = rewrite(given)
    flag, _, value = joined.partition("=")
    assert (others, flag) == (["serve", "m", "--port", "1"], "--hf-overrides")
    assert json.loads(value) == {"a": {"x": 1, "b_c": 32000}, "d": "yarn", "e": ["p", "q"], "f": -0.5}
    plain = ["generate", "m", "--prompt", "--a.b", "--hf-overrides", "{}", "--hf-token", "t"]
    assert rewrite(plain) == plain
    with pytest.raises(OptionError, match=r"--rope-scaling\.factor needs a value"):
        rewrite(["serve", "--rope-scaling.factor", "--port", "1"])


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("prot", "port"),
        ("max-model-length", "max-model-len"),
        ("max-num-seq", "max-num-seqs"),
        ("tensor-paralel-size", "tensor-parallel-size"),
        ("data-parallel-rank", None),
        ("decode-context-parallel-size", None),
        ("enable-eplb", None),
        ("grpc-port", None),
    ],
)
def test_only_a_slip_gets_a_suggestion(typed, meant):
    assert closest(typed, KNOWN) == meant


def test_the_command_takes_dotted_flags_and_suggests_sparingly(tiny):
    command = ["generate", tiny("qwen2"), "--prompt", "a", "--max-tokens", 3]
    drafts = ["--speculative-config.method", "ngram", "--speculative-config.num_speculative_tokens=2"]
    status, output, _ = headrace(*command, *drafts, "--override-generation-config.temperature", 0)
    assert (status, output) == headrace(*command, "--temperature", 0)[:2]
    assert "Did you mean --max-model-len?" in headrace(*command, "--max-model-length", 9)[2]
    assert "--enable-eplb. --help lists" in headrace(*command, "--enable-eplb")[2]
