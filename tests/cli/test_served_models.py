"""What `headrace serve` makes of its arguments and its config file."""

import math
from unittest.mock import Mock

import pytest
import typer

from headrace.cli.arguments import rewrite
from headrace.cli.main import app
from headrace.core.errors import OptionError
from headrace.server import main
from headrace.server.hosting.catalog import Catalog

FILE = """
quantization: int8
kv-cache-tokens: 1K
models:
  - &first
    model: owner/chat
    served-model-name: [chat, 1.10]
    quantization: int4
    kv_cache_memory_bytes: 1G
    keep-alive: -1
    revision: 0123
    no-enable-prefix-caching: true
    hf-overrides: {a: 1}
    tool-call-parser: hermes
  - {<<: *first, served-model-name: twin}
  - owner/embed
"""


@pytest.fixture(scope="module")
def command():
    return typer.main.get_command(app).commands["serve"]


@pytest.fixture
def plan_of(command, monkeypatch, tmp_path):
    def plan_of(arguments="", text=None):
        plans, path = [], tmp_path / "models.yaml"
        monkeypatch.setattr("headrace.server.main.serve", plans.append)
        path.write_bytes((text or "").encode())
        words = rewrite(["serve", *arguments.split(), *(["--config", str(path)] if text else [])])
        command.invoke(command.make_context("serve", words[1:]))
        return plans[0]

    return plan_of


def names(plan):
    return {spec.names[0]: spec.engine.model for spec in plan.named}


@pytest.mark.parametrize("text", [FILE, "\ufeff" + FILE.replace("\n", "\r\n\r\n")])
def test_a_model_s_flags_overrule_the_shared_ones(plan_of, text):
    chat, twin, embed = plan_of("--keep-alive 1m", text).named
    assert (chat.names, twin.names, embed.names, twin.engine) == (
        ["chat", "1.10"],
        ["twin"],
        ["owner/embed"],
        chat.engine,
    )
    assert (chat.server.keep_alive_seconds, embed.server.keep_alive_seconds) == (math.inf, 60)
    own = chat.engine
    assert (own.quantization, own.kv_cache_tokens, own.kv_cache_memory_bytes) == ("int4", None, 1 << 30)
    assert (own.revision, own.enable_prefix_caching, own.hf_overrides) == ("0123", False, '{"a": 1}')
    assert (embed.engine.quantization, embed.engine.kv_cache_tokens, embed.engine.revision) == ("int8", 1024, None)


@pytest.mark.parametrize(
    ("arguments", "text", "expected", "is_pooled"),
    [
        ("a --served-model-name x y", None, {"x": "a"}, False),
        ("--model a", None, {"a": "a"}, False),
        ("", "model: a", {"a": "a"}, False),
        ("b", "model: a", {"b": "b"}, False),
        ("", "models: [a]", {"a": "a"}, False),
        ("twin", FILE.replace("keep-alive: -1", ""), {"twin": "owner/chat"}, False),
        ("a --keep-alive 1m", None, {"a": "a"}, True),
        ("a --allow-pull", None, {"a": "a"}, True),
        ("--api-key k a", None, {"a": "a"}, False),
        ("a b --api-key k l", None, {"a": "a", "b": "b"}, True),
        ("a b --served-model-name x y", None, {"x": "a", "y": "b"}, True),
        ("", "model: [a, b]", {"a": "a", "b": "b"}, True),
        ("", "models:\n  x: a\n  b:\n  y: {model: c}\n  d: {seed: 1}", {"x": "a", "b": "b", "y": "c", "d": "d"}, True),
        ("", None, {}, True),
    ],
)
def test_the_ways_to_name_models(plan_of, arguments, text, expected, is_pooled):
    plan = plan_of(arguments, text)
    assert (names(plan), plan.only is None) == (expected, is_pooled)


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        ("a b --served-model-name x", None, "one name for each model"),
        ("--port 1 a --api-key first second", None, "could be a key or a model"),
        ("--tokenizer t", None, "--tokenizer is for one model"),
        ("a b --keep-alive soon", None, "'soon'"),
        ("a b --max-loaded-models 0", None, "max_loaded_models"),
        ("a b --served-model-name x x", None, "Two models are named 'x'"),
        ("a b --lora-root .", None, "--enable-lora"),
        ("", "models:", "nothing under"),
        ("", "model:\nhost: 0.0.0.0", "blank model"),
        ("", "model: []", "blank model"),
        ("--model=", None, "model must be"),
        ("", "models: [{seed: 1}]", "without `model:`"),
        ("", "models:\n  a:\n  a:", "'a' twice"),
        ("", "models: {a: {sead: 1}}", "'sead'"),
        ("", "models: {a: {seed: x}}", "seed of a.*'x'"),
        ("", "models: {a: {api-key: k}}", "--api-key is for the whole server"),
        ("", "models: {a: {dtype: x}, b: }", "For a: dtype"),
        ("", "models: {a: {lora-modules: x=y}, b: }", "of a need enable-lora"),
    ],
)
def test_a_mistake_is_explained(plan_of, arguments, text, message):
    def start():
        plan = plan_of(arguments, text)
        plan.check_adapters()
        Catalog(plan)

    with pytest.raises((OptionError, typer.BadParameter), match=message):
        start()


@pytest.mark.parametrize(
    ("arguments", "is_local", "warns"), [("", False, True), ("", True, False), ("a b", False, False)]
)
def test_offering_every_model_to_other_machines_is_announced(plan_of, monkeypatch, arguments, is_local, warns):
    monkeypatch.setattr(main, "is_local", lambda _: is_local)
    monkeypatch.setattr(main, "logger", logger := Mock())
    monkeypatch.setattr(Catalog, "__init__", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        main._serve_several(plan_of(arguments), None, None)
    assert logger.warning.called == warns
