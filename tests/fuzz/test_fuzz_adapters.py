"""A damaged adapter runs or is refused with a HeadraceError, in little memory, and the engine goes on."""

import functools
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.adapters import write_adapter
from support.campaigns import campaign
from support.checkpoints import write_tiny
from support.damage import damaged_bytes, damaged_json, damaged_tensors, outcome, replaced

from headrace import LLM, HeadraceError, SamplingParams

ADAPTERS = {
    "lora": ("qwen2", {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "modules_to_save": ["o_proj"]}),
    "experts": ("qwen3-moe", {"target_modules": ["v_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
    "prompt": ("qwen2", {"virtual_tokens": 3}),
}
SETTINGS = [
    {"rank_pattern": {"q_proj": 4}, "alpha_pattern": {r"layers\.0.*": 2.0}, "use_rslora": True},
    {"layers_to_transform": [0], "exclude_modules": ["a"], "peft_version": "0.1.0"},
]
ENDINGS = ["experts.0.up_proj.lora_A.weight", "experts.0.gate_proj.weight", "lora_embedding_A", "base_layer", "bias"]
PARAMS = SamplingParams(max_tokens=1, temperature=0, logprobs=0)


def make_models(root):
    """A function from an adapter's name to an engine and a request."""

    @functools.cache
    def model(name):
        family, options = ADAPTERS[name]
        base = write_tiny(root / f"{name}-base", family)
        request, _ = write_adapter(base, root / name, **options)
        return LLM(base, enable_lora=True, kv_cache_tokens=128, num_threads=1), root / name, request

    return model


def _use(rng, model, filename, damage):
    llm, folder, request = model(rng.choice(list(ADAPTERS)))

    def score():
        return llm.generate([1, 2, 3], PARAMS, use_tqdm=False, lora_request=request)[0].outputs[0].cumulative_logprob

    expected = score()
    with replaced(path := folder / filename, damage(path.read_bytes())):
        result = outcome(score)
    assert score() == expected
    return result


def config(rng, model):
    def damage(data):
        given = {key: value for key, value in json.loads(data).items() if value is not None}
        return damaged_json(rng, given, SETTINGS)

    return _use(rng, model, "adapter_config.json", damage)


def tensors(rng, model):
    return _use(rng, model, "adapter_model.safetensors", lambda data: damaged_tensors(rng, data, ENDINGS))


def file_bytes(rng, model):
    filename = rng.choice(["adapter_config.json", "adapter_model.safetensors"])
    return _use(rng, model, filename, lambda data: damaged_bytes(rng, data, 2000))


TARGETS = [config, tensors, file_bytes]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_models(tmp_path_factory.mktemp("damaged"))


@pytest.mark.parametrize("target", TARGETS)
@campaign(50)
@given(rng=st.randoms(use_true_random=True))
def test_damage_is_refused_or_harmless(model, target, rng):
    assert isinstance(target(rng, model), float | HeadraceError)


def test_patterns_that_would_take_gigabytes_to_compile_are_refused(model):
    patterns = {rf"\w{{100}}{number}": 4 for number in range(4096)}

    def damage(data):
        return json.dumps(json.loads(data) | {"rank_pattern": patterns}).encode()

    error = _use(random.Random(1), model, "adapter_config.json", damage)
    assert "rank_pattern must be shorter, with fewer repetitions" in str(error)
