"""Random damage to files, and what must hold of a model that has suffered it."""

import contextlib
import copy
import json
import math
import resource
import warnings

import psutil

from headrace import LLM, HeadraceError, SamplingParams

SIZES = [0, 1, 2, 3, 7, 16, 32, 64, 72, 255, 4096, 10**6, 1 << 24, 10**9, 1 << 31, 1 << 40, 1 << 60, (1 << 64) - 1]
NUMBERS = [-1, -(1 << 40), 10**400, 0.0, 0.5, 1.0, 4.0, -0.5, 1e-320, 1e-40, 1e29, 1e308, math.inf, math.nan]
TEXTS = ["", " ", "a", "1", "false", "\0", "\ud800", "é" * 300, "../a", "/", "$A", "a b", "a:b", "{{", "<|im_end|>"]
OTHERS = [None, True, False, [], {}, [[]], [None], [1, 2], [1, 2, 3], ["a", "b"], [{}], {"a": 1}, {"type": []}]
_ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "I8": 1, "U8": 1, "I32": 4, "I64": 8, "F64": 8, "BOOL": 1}
_SPARE_BYTES = 1 << 30


@contextlib.contextmanager
def guarded():
    """Makes errors of warnings and of large allocations."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _SPARE_BYTES, hard))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def outcome(action):
    """Its result, or the HeadraceError with which it refuses."""
    try:
        with guarded():
            return action()
    except HeadraceError as error:
        refusal = error
    assert not isinstance(refusal.__context__, MemoryError) or "unpickled" in str(refusal), refusal
    assert len(str(refusal).encode(errors="replace")) < 2000
    return refusal


def load_and_use(model, **options):
    def use():
        with LLM(model, kv_cache_tokens=128, max_num_seqs=2, num_threads=1, weight_cache_gb=0, **options) as llm:
            params = SamplingParams(max_tokens=2, temperature=0, logprobs=1)
            (result,) = llm.generate([1, 2, 3], params, use_tqdm=False)
            llm.generate("a é <|im_end|>", params, use_tqdm=False)
            with contextlib.suppress(HeadraceError):
                llm.chat([{"role": "user", "content": "Hi"}], params, use_tqdm=False)
            return result.outputs[0].cumulative_logprob

    return outcome(use)


@contextlib.contextmanager
def replaced(path, data):
    original = path.read_bytes() if path.exists() else None
    path.write_bytes(data)
    try:
        yield
    finally:
        path.unlink() if original is None else path.write_bytes(original)


def damaged_bytes(rng, data, end=None):
    """Within the first `end`."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(max(1, min(end or len(data), len(data))))
        match rng.randrange(6):
            case 0:
                del data[at : at + rng.choice([1, 8, len(data)])]
            case 1:
                data[at:at] = rng.randbytes(rng.randint(1, 8))
            case 2:
                data[at : at + 8] = rng.choice(SIZES).to_bytes(8, "little")
            case 3:
                data[at : at + 1] = bytes([rng.choice(b"0123456789 \n")])
            case _:
                data[at : at + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
    return bytes(data)


def damaged_json(rng, value, additions=()):
    """`additions` are objects whose entries may be added first, so that they can be damaged too."""
    value = copy.deepcopy(value | rng.choice([{}, *additions]) if additions else value)
    for _ in range(rng.randint(1, 2)):
        parent = value
        while parent:
            keys = list(parent) if isinstance(parent, dict) else range(len(parent))
            nested = [key for key in keys if parent[key] and isinstance(parent[key], dict | list)]
            if not nested or rng.random() < 0.5:
                _damage_entry(rng, parent, rng.choice(keys))
                break
            parent = parent[rng.choice(nested)]
    return json.dumps(value).encode()


def _damage_entry(rng, parent, key):
    old, kind = parent[key], rng.randrange(8)
    if kind == 0:
        del parent[key]
    elif kind == 1 and isinstance(parent, dict):
        parent[rng.choice(TEXTS)] = parent.pop(key)
    elif kind == 2 and type(old) is int:
        parent[key] = rng.choice([old + 1, old - 1, old * 2, old // 2, float(old % 10**9), str(old)])
    else:
        alike = {int: SIZES, float: NUMBERS, str: TEXTS}.get(type(old), OTHERS)
        parent[key] = copy.deepcopy(rng.choice(rng.choice([alike, alike, SIZES, NUMBERS, TEXTS, OTHERS])))


def split_header(data):
    """Of a safetensors file: its header, and the bytes of its tensors."""
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def join_header(text, body):
    return len(text).to_bytes(8, "little") + text + body


def damaged_shape(rng, shape):
    shape, at = list(shape), rng.randrange(max(1, len(shape)))
    old = shape[at] if shape else 1
    size = rng.choice([0, 1, 2, old + 1, max(0, old - 1), old // 2, 2 * old])
    resized = [*shape[:at], size, *shape[at + 1 :]]
    others = [[], shape[::-1], shape[1:], [1, *shape], [*shape, 1], [math.prod(shape)], [0, rng.choice(SIZES)]]
    return rng.choice([resized, rng.choice(others), [rng.choice(SIZES), 0, *shape[2:]][: max(2, len(shape))]])


def damaged_name(rng, name, endings):
    parts = name.split(".")
    at = rng.randrange(len(parts))
    parts[at : rng.choice([at, at + 1, len(parts)])] = [rng.choice([*endings, "0", "1", "999999", "٣", "\n", ""])]
    return ".".join(parts)


def damaged_tensors(rng, data, endings=()):
    """A valid safetensors file with other tensors. `endings` are parts of the names that they may get."""
    header, body = split_header(data)
    header.pop("__metadata__", None)
    tensors = {name: (at["dtype"], at["shape"], body[slice(*at["data_offsets"])]) for name, at in header.items()}
    for _ in range(rng.randint(1, 2)):
        if not tensors:
            break
        dtype, shape, values = tensors[name := rng.choice(list(tensors))]
        kind = rng.randrange(7)
        if kind in (0, 1):
            del tensors[name]
        if kind in (1, 2):
            tensors[damaged_name(rng, name, endings)] = dtype, shape, values
        elif kind == 3:
            tensors[name] = rng.choice(list(_ITEM_BYTES)), shape, values
        elif kind == 4:
            tensors[name] = dtype, shape, rng.choice([b"\0", b"\xff", b"\x7f", b"\xff\xff\xff\x7f", b"\1\0\0\0"])
        elif kind:
            tensors[name] = dtype, damaged_shape(rng, shape), values
    header, body = {}, bytearray()
    for name, (dtype, shape, values) in tensors.items():
        size = math.prod(shape) * _ITEM_BYTES[dtype]
        if size < 1 << 24:
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(body), len(body) + size]}
            body += repeated(values, size)
    return join_header(json.dumps(header).encode(), body)


def repeated(values, size):
    values = values or b"\0"
    return (values * (size // len(values) + 1))[:size]
