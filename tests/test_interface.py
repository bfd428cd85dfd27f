"""Pins what programs may rely on. A line of interface.txt may be added, but never changed or removed."""

import dataclasses
import inspect
import re
import subprocess
import sys
from collections import ChainMap
from importlib import metadata, resources
from pathlib import Path

import typer
from support.servers import Server

import headrace
from headrace import plugins
from headrace.cli.main import app
from headrace.core import ignored_options, pooling
from headrace.core.options import EngineOptions
from headrace.server.protocols.routes import ADAPTER_ROUTES, OLLAMA_ROUTES, ROUTES

PINNED = Path(__file__).with_name("interface.txt")
RESULTS = (pooling.EmbeddingOutput, pooling.ClassificationOutput, pooling.ScoringOutput, pooling.RewardOutput)
SERVERS_OWN = ("AsyncLLM.submit", "AsyncLLM.fail_all", "AsyncLLM.num_sequences", "AsyncLLM.submission_sizes")
# Those that are transformers'. Its other members are the engine's own.
TOKENIZER_NAMES = """
    __call__ __len__ apply_chat_template batch_decode convert_ids_to_tokens convert_tokens_to_ids decode encode
    get_vocab all_special_ids bos_token bos_token_id chat_template eos_token eos_token_id pad_token pad_token_id
    special_tokens_map vocab_size
"""


def signature(name, function):
    """A line for the parameters whose order matters, and one for each of the others."""
    given = inspect.signature(function)
    bare = [one.replace(annotation=one.empty) for one in given.parameters.values() if one.name not in ("self", "cls")]
    yield f"{name}{inspect.Signature([one for one in bare if one.kind != one.KEYWORD_ONLY])}"
    yield from (f"{name}(*, {one})" for one in bare if one.kind == one.KEYWORD_ONLY)


def members(kind, *, constructed=True):
    name = kind.__name__
    mixins = [base for base in kind.__mro__ if base.__name__.endswith("Methods")]  # only their members are public
    yield f"class {name}({', '.join(base.__name__ for base in kind.__bases__ if base not in (object, *mixins))})"
    if constructed and "__init__" in vars(kind):
        yield from signature(name, kind.__init__)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    yield from (f"{name}.{field}" for field in fields if not constructed)
    for member, value in ChainMap(*map(vars, (kind, *mixins))).items():
        if member == "from_engine_args":
            yield from signature(f"{name}.{member}", value.__func__)
        if member[0] != "_" and member not in fields and not isinstance(value, classmethod):
            yield from signature(f"{name}.{member}", value) if callable(value) else [f"{name}.{member}"]


def python_interface(llm):
    for module in (headrace, plugins):
        for name in module.__all__:
            yield f"from {module.__name__} import {name}"
            if inspect.isclass(kind := getattr(module, name)):
                lines = members(kind, constructed=module is headrace or name == "TorchPlugin")
                yield from (line for line in lines if not line.startswith(SERVERS_OWN))
    for result in RESULTS:
        yield from members(result, constructed=False)
    yield from (f"LLM(*, {field.name}={field.default!r})" for field in dataclasses.fields(EngineOptions)[1:])
    yield from (f"LLM accepts {name}" for name in ignored_options.IGNORED_OPTIONS | ignored_options.NEUTRAL_OPTIONS)
    yield from (f"LLM.stats()[{key!r}]" for key in llm.stats())
    for name in TOKENIZER_NAMES.split():
        member = getattr(llm.get_tokenizer(), name)
        yield from signature(f"tokenizer.{name}", member) if callable(member) else [f"tokenizer.{name}"]


def command_line():
    """The engine's flags, which many commands share, are listed once."""
    top = typer.main.get_command(app)

    def flags(command):
        return {
            "/".join([*one.opts, *one.secondary_opts] if one.name != "models" else ["model"])
            + ("" if one.hidden or one.default is None else f"={one.default}")
            for one in command.params
        }

    shared = flags(top.commands["plan"]) & flags(top.commands["serve"])
    yield from (f"headrace ENGINE_FLAGS {flag}" for flag in shared)
    yield from (f"headrace {flag}" for flag in flags(top))
    for name, command in top.commands.items():
        own = flags(command)
        if len(shared - own) < 3:
            own = (own - shared) | {"ENGINE_FLAGS" + "".join(f" but {flag}" for flag in sorted(shared - own))}
        yield from (f"headrace {name} {flag}" for flag in own)


def http_interface(server):
    for path, methods in server.http.get("/openapi.json").json()["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)
    for path, route in (ROUTES | ADAPTER_ROUTES | OLLAMA_ROUTES).items():
        yield from (f"POST {path} {field.alias or name}" for name, field in route.body_type.model_fields.items())
    metrics = re.findall(r"^# TYPE (vllm:.*)", server.http.get("/metrics").text, re.M)
    yield from (f"metric {line}" for line in metrics if "_created " not in line)  # those are the library's


def test_the_interface_is_the_pinned_one(qwen, tiny, tmp_path):
    flags = "--enable-lora", "--lora-root", tmp_path, "--batch-dir", tmp_path / "b"
    with Server(tiny("qwen2"), *flags, "--enable-sleep-mode", "--weights-root", tmp_path) as server:
        lines = sorted({*python_interface(qwen), *command_line(), *http_interface(server)})
    (actual := tmp_path / PINNED.name).write_text("\n".join(lines) + "\n")
    pinned = set(PINNED.read_text().splitlines())
    accepted = {f"LLM accepts {field.name}" for field in dataclasses.fields(EngineOptions)}  # some were once ignored
    assert not pinned - set(lines) - accepted, "Programs that use these would break."
    assert not set(lines) - pinned, f"These would be public for good. If they should be, copy {actual} to {PINNED}."


def test_the_package_is_typed_and_knows_its_version():
    assert (resources.files("headrace") / "py.typed").is_file()
    printed = subprocess.check_output([sys.executable, "-m", "headrace", "--version"], text=True)
    assert printed == f"headrace {metadata.version('headrace')}\n"


def test_help_is_grouped_and_imports_no_engine():
    command = [sys.executable, "-X", "importtime", "-m", "headrace", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert {"Server:", "Model:", "Precision:", "Parallelism:"} <= set(result.stdout.splitlines())
    assert not re.findall(r"\| +(?:numpy|fastapi|tokenizers|headrace\.engine)$", result.stderr, re.M)
