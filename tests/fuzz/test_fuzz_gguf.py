"""A damaged GGUF file loads and runs, or is refused with a HeadraceError, in little memory."""

import functools
import math
import os
import struct

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import damage
from support.campaigns import campaign
from support.checkpoints import write_tiny
from support.damage import damaged_bytes, load_and_use
from support.gguf_files import Type, write_gguf

from headrace import HeadraceError

FAMILIES = ["qwen2-moe", "qwen3-next", "qwen2", "llama", "neox", "qwen3.5"]
FAMILIES += ["granite-hybrid", "gemma4", "gemma4-moe", "gpt-oss", "phi3", "ministral3"]
KEYS = """
    .nextn_predict_layers .pooling_type .attention.causal .attention.scale .expert_count .expert_weights_norm
    .rope.dimension_sections .rope.scaling.type .rope.scaling.factor .rope.scale_linear .ssm.state_size
    .full_attention_interval .attention.key_length general.alignment general.type general.sampling.temp split.no
    .attention.sliding_window_pattern .attention.head_count_kv .rope.scaling.finetuned .rope.scaling.attn_factor
    split.count tokenizer.chat_template tokenizer.ggml.scores tokenizer.ggml.bos_token_id tokenizer.ggml.eot_token_id
    tokenizer.ggml.unknown_token_id tokenizer.ggml.add_bos_token tokenizer.ggml.add_space_prefix
""".split()  # noqa: SIM905
VALUES = [-1, 0.5, 1e29, math.nan, True, False, [], [0], [1, 2, 3], [0.5], ["a", "b"], "", "a", "llama", "yarn", "{{"]
ENDINGS = ["bias", "ssm_a", "attn_qkv.weight", "ffn_gate_up_exps.weight", "rope_freqs.weight", "nextn.a", "norm.weight"]
_EXPERTS = {"mlp_only_layers": [], "decoder_sparse_step": 1, "use_sliding_window": False}
_CODES = {bool: (7, "?"), int: (10, "Q"), float: (6, "f"), str: (8, "")}


def make_models(root):
    """A function from a family to a path to write to, its file's metadata, and its tensors."""

    @functools.cache
    def model(name):
        source = write_tiny(root / name, name, hidden_size=96, **_EXPERTS if name in FAMILIES[:2] else {})
        path, _ = write_gguf(source, root / f"{name}-gguf", lambda name: Type.Q8_0 if "attn_q" in name else Type.F16)
        reader = gguf.GGUFReader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        tensors = {one.name: (one.tensor_type, one.shape.tolist(), one.data.tobytes()) for one in reader.tensors}
        return root / "damaged.gguf", metadata, tensors

    return model


def _string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _value(value):
    items = value if isinstance(value, list) else [value]
    number, code = (11, "q") if items == [-1] else _CODES[type(items[0]) if items else int]
    opening = struct.pack("<IIQ", 9, number, len(items)) if isinstance(value, list) else struct.pack("<I", number)
    return opening + (struct.pack(f"<{len(items)}{code}", *items) if code else b"".join(map(_string, items)))


def encode(metadata, tensors):
    """The header and the rest."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    header += b"".join(_string(key) + _value(value) for key, value in metadata.items())
    body = bytearray()
    for name, (kind, shape, values) in tensors.items():
        header += _string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, len(body))
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = min(1 << 22, math.prod(shape) // block * block_bytes)
        body += damage.repeated(values, size) + bytes(-size % 32)
    return header + bytes(-len(header) % 32), body


def _load(path, data):
    path.write_bytes(data)
    return load_and_use(path)


def container(rng, model):
    path, metadata, tensors = model(rng.choice(FAMILIES))
    header, body = encode(metadata, tensors)
    return _load(path, damaged_bytes(rng, header + body, rng.choice([40, 900, len(header)])))


def metadata(rng, model):
    path, values, tensors = model(rng.choice(FAMILIES))
    values, architecture = dict(values), values["general.architecture"]
    if rng.random() < 0.2:
        values["tokenizer.ggml.model"] = "llama"
    for _ in range(rng.randint(1, 3)):
        key = rng.choice(rng.choice([list(values), list(values), KEYS]))
        key = architecture * key.startswith(".") + key
        if isinstance(old := values.pop(key, None), list) and old and rng.random() < 0.5:
            values[key] = rng.choice([old[:-1], old[1:], old[:1] * len(old), old * 2])
        elif rng.random() < 0.9:
            values[key] = rng.choice(rng.choice([damage.SIZES, VALUES]))
    return _load(path, b"".join(encode(values, tensors)))


def tensors(rng, model):
    path, values, stored = model(rng.choice(FAMILIES))
    stored = dict(stored)
    for _ in range(rng.randint(1, 2)):
        kind, shape, data = stored.pop(name := rng.choice(list(stored)))
        match rng.randrange(6):
            case 0:
                stored[damage.damaged_name(rng, name, ENDINGS)] = kind, shape, data
            case 1:
                stored[name] = rng.choice(list(Type)), shape, data
            case 2:
                stored[name] = kind, shape, rng.choice([b"\0", b"\xff", b"\x7b"])
            case 3 | 4:
                stored[name] = kind, [size % (1 << 64) for size in damage.damaged_shape(rng, shape)], data
    return _load(path, b"".join(encode(values, stored)))


TARGETS = [container, metadata, tensors]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_models(tmp_path_factory.mktemp("damaged"))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_undamaged_file_runs(model, name):
    path, *parts = model(name)
    assert _load(path, b"".join(encode(*parts))) < 0


@pytest.mark.parametrize("target", TARGETS)
@campaign(70)
@given(rng=st.randoms(use_true_random=True))
def test_damage_is_refused_or_harmless(model, target, rng):
    assert isinstance(target(rng, model), float | HeadraceError)


@pytest.mark.parametrize(
    ("before", "skipped", "message"),
    [
        (b"GGUF", 4, "counts 1099511627776 tensors"),
        (b"GGUF", 12, "1099511627776 settings"),
        (b"general.architecture", 4, "has a length of 1099511627776"),
        (b"tokenizer.ggml.tokens", 8, "'tokenizer.ggml.tokens' counts 1099511627776 items"),
        (b"tokenizer.ggml.token_type", 8, "'tokenizer.ggml.token_type' counts 1099511627776 items"),
    ],
)
def test_an_absurd_count_is_refused_however_large_the_file(model, before, skipped, message):
    path, *parts = model("qwen2")
    data = b"".join(encode(*parts))
    at = data.index(before) + len(before) + skipped
    path.write_bytes(data[:at] + struct.pack("<Q", 1 << 40) + data[at + 8 :])
    os.truncate(path, 1 << 32)
    assert message in str(load_and_use(path))


def test_settings_of_another_family_size_nothing(model):
    path, values, stored = model("qwen2")
    keys = "state_size", "conv_kernel", "group_count", "time_step_rank", "inner_size"
    sizes = {f"qwen2.ssm.{key}": 2 if key == "group_count" else 1 << 24 for key in keys}
    error = _load(path, b"".join(encode(values | sizes, stored | {"blk.0.ssm_a": (Type.F32, [1], b"")})))
    assert "no place" in str(error)
