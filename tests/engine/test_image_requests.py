"""The engine's promises hold for requests with images."""

import functools
import hashlib
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import seeded
from support.scoring import bits, complete, random_tokens
from support.vision import IDS, ask, picture, placeholder, write_vision_model

from headrace import LLM, EngineArgs, HeadraceError, LLMEngine, SamplingParams
from headrace.backends.cpu import _native
from headrace.engine.tower_runner import TowerRunner

FAMILIES = ["idefics3", "llava_onevision", "gemma3", "gemma4", "gemma4-spans"]
IMAGES = [picture(70, 101), picture(75, 31, 1)]
SMALL = {"num_threads": 1, "kv_cache_tokens": 2048, "weight_cache_gb": 0, "quantization": "int8"}
PARAMS = {"temperature": 0.9, "seed": 5, "max_tokens": 12, "logprobs": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    """Its values come from hashes, so that no library's version can change a pinned digest."""

    @functools.cache
    def write(name):
        write_vision_model(folder := tmp_path_factory.mktemp(name), name, save_original_format=False)
        tensors = load_file(path := folder / "model.safetensors")
        drawn = {key: seeded.tensor(key, values.shape) for key, values in tensors.items() if values.ndim}
        bounds = {key: np.array(2 if "max" in key else -2, np.float32) for key in tensors.keys() - drawn.keys()}
        save_file(drawn | bounds, path)
        return folder

    return write


def prompt_of(name, images=IMAGES):
    text = "Here are some pictures: " + " and ".join([placeholder(name)] * len(images)) + ". What is in them?"
    return {"prompt": text, "multi_modal_data": {"image": images}}


def run(llm, prompts, **params):
    return llm.generate(prompts, SamplingParams(**PARAMS | params), use_tqdm=False)


def outcome(llm, prompt, **params):
    return bits(run(llm, [prompt], **params)[0].outputs[0])


@pytest.mark.parametrize("name", FAMILIES)
def test_in_a_crowd_in_small_chunks_and_from_each_cache(folder_of, name):
    alone = outcome(LLM(folder_of(name), enable_prefix_caching=False, **SMALL), prompt_of(name))
    busy = LLM(folder_of(name), max_num_batched_tokens=13, max_step_seconds=0.001, **SMALL | {"num_threads": 3})
    crowd = [random_tokens(33), prompt_of(name, [picture(20, 20, 2)]), prompt_of(name, IMAGES[::-1]), "Hello"]
    for is_cached in (False, True):
        result = run(busy, [*crowd, prompt_of(name)])[-1]
        assert bits(result.outputs[0]) == alone
        assert not is_cached or result.num_cached_tokens > len(result.prompt_token_ids) - 20


@pytest.mark.parametrize(("name", "encoder_cache_gb"), [("idefics3", 0), ("gemma3", 1), ("gemma4-spans", 0)])
def test_preempted(folder_of, name, encoder_cache_gb):
    prompts = [prompt_of(name, [picture(20, 90, seed)]) for seed in range(4)]
    roomy = run(LLM(folder_of(name), **SMALL), prompts, max_tokens=150)
    length = len(roomy[0].prompt_token_ids) + 150
    options = SMALL | {"kv_cache_tokens": length + 120, "max_model_len": length, "encoder_cache_gb": encoder_cache_gb}
    tight = LLM(folder_of(name), max_num_batched_tokens=40, **options)
    results = run(tight, prompts, max_tokens=150)
    assert tight.stats()["num_preemptions"]
    assert [bits(one.outputs[0]) for one in results] == [bits(one.outputs[0]) for one in roomy]


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("idefics3", {"tensor_parallel_size": 2}),
        ("gemma3", {"context_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("gemma4-spans", {"tensor_parallel_size": 2}),
        ("gemma4", {"pipeline_layer_partition": "3,1", "pipeline_parallel_size": 2}),
    ],
    ids=str,
)
def test_split(folder_of, name, split):
    with LLM(folder_of(name), max_num_batched_tokens=40, **SMALL, **split) as llm:
        assert outcome(llm, prompt_of(name)) == outcome(LLM(folder_of(name), **SMALL), prompt_of(name))


@pytest.mark.parametrize("isa", _native.supported_isas())
@pytest.mark.parametrize(
    ("name", "size", "quantization", "digest"),
    [
        ("idefics3", (32, 32), None, "d3b14766107e"),
        ("llava", (24, 24), "int8", "f07977b8baae"),
        ("gemma3", (56, 56), "int8", "c31f0f4be400"),
        ("gemma4-spans", (84, 120), None, "cc707655dc93"),
    ],
)
def test_pinned_bits_on_each_instruction_set(folder_of, monkeypatch, isa, name, size, quantization, digest):
    """The images need no resizing, which is Pillow's work."""
    monkeypatch.setenv("HEADRACE_ISA", isa)
    prompt = prompt_of(name, [seeded.random_array("image", (*size, 3), np.uint8)])
    prompt["mm_processor_kwargs"] = {"do_resize": False} if name == "idefics3" else None
    tokens, steps = outcome(LLM(folder_of(name), **SMALL | {"quantization": quantization}), prompt)
    numbers = [*tokens, *(number for step in steps for pair in sorted(step.items()) for number in pair)]
    assert hashlib.sha256(np.array(numbers, "<f8").tobytes()).hexdigest()[:12] == digest


@pytest.mark.parametrize("name", ["llava", "gemma3"])
def test_two_images_of_one_size_share_no_cache_entry(folder_of, name):
    side = {"llava": 24, "gemma3": 56}[name]
    first = np.array(picture(side, side))
    second = first.copy()
    second[-1, -1, -1] ^= 1
    llm, fresh = (LLM(folder_of(name), **SMALL | {"quantization": None}) for _ in range(2))
    before, after = (run(llm, [prompt_of(name, [image])])[0] for image in (first, second))
    assert (llm.stats()["num_encoded_items"], after.num_cached_tokens) == (2, 16)  # the text before the image
    assert bits(before.outputs[0]) != bits(after.outputs[0]) == outcome(fresh, prompt_of(name, [second]))


def test_images_with_the_same_tiles_but_other_margins_share_no_entry(folder_of):
    """Black bars are padding in one of them, and part of the picture in the other."""
    wide = np.array(picture(12, 48))
    images = [wide, np.pad(wide, ((6, 6), (0, 0), (0, 0)))]
    llm = LLM(folder_of("llava_next"), **SMALL)
    lengths = {len(ask(llm, "<image>", image).prompt_token_ids) for image in images}
    assert (len(lengths), llm.stats()["num_encoded_items"]) == (2, 4)


@pytest.mark.parametrize("options", [{}, {"enable_prefix_caching": False}, {"encoder_cache_gb": 0}], ids=str)
def test_an_image_in_a_conversation_is_encoded_once(folder_of, options):
    llm = LLM(folder_of("llava"), **SMALL | options)
    parts = [{"type": "image_pil", "image_pil": IMAGES[0]}, {"type": "text", "text": "What is this?"}]
    messages = [{"role": "user", "content": parts}]
    for _ in range(3):
        (result,) = llm.chat(messages, SamplingParams(max_tokens=4), use_tqdm=False)
        assert IDS["<image>"] in result.prompt_token_ids
        messages += [{"role": "assistant", "content": "Noise."}, {"role": "user", "content": "Are you sure?"}]
    assert llm.stats()["num_encoded_items"] == 1


@pytest.fixture
def engine(folder_of, monkeypatch):
    """Its tower is loaded, and gets the least work that it can do between two steps."""
    encode, clock = TowerRunner.encode, SimpleNamespace(monotonic=lambda: clock.now, now=0)

    def in_single_stages(runner, item, seconds_left):
        work = encode(runner, item, lambda: 0)
        try:
            while True:
                next(work)
                clock.now += 1
                yield
        except StopIteration as end:
            return end.value

    monkeypatch.setattr(TowerRunner, "encode", in_single_stages)
    monkeypatch.setattr("headrace.engine.encoding.time", clock)
    engine = LLMEngine.from_engine_args(EngineArgs(model=str(folder_of("llava")), **SMALL))
    engine.add_request("first", prompt_of("llava", [picture(9, 9, 7)]), SamplingParams(max_tokens=1))
    finish(engine)
    return engine


def finish(engine):
    results = {}
    while engine.has_unfinished_requests():
        results |= {result.request_id: result for result in engine.step()}
    return {name: bits(result.outputs[0]) for name, result in results.items() if result.outputs[0].logprobs}


def test_a_stream_goes_on_during_an_encoding(engine):
    engine.add_request("text", "Hello", SamplingParams(**PARAMS | {"max_tokens": 900}))
    engine.step()
    engine.add_request("image", prompt_of("llava", IMAGES[:1]), SamplingParams(**PARAMS))
    num_steps = 0
    while (names := {result.request_id for result in engine.step()}) == {"text"}:
        num_steps += 1
    assert names == {"text", "image"}
    assert num_steps >= 8  # a tile is one pass, so these came from within it


def test_an_aborted_encoding_harms_no_other_request(engine, folder_of):
    prompts = {"same": prompt_of("llava", IMAGES[:1]), "other": prompt_of("llava", IMAGES[1:]), "text": "Hello"}
    expected = {name: outcome(LLM(folder_of("llava"), **SMALL), prompt) for name, prompt in prompts.items()}
    for name, prompt in {"alone": prompt_of("llava", [picture(9, 9)]), "shared": prompts["same"], **prompts}.items():
        engine.add_request(name, prompt, SamplingParams(**PARAMS))
    for name in ("alone", "shared"):
        assert {result.request_id for _ in range(3) for result in engine.step()} <= {"text"}
        engine.abort_request([name])
    assert finish(engine) == expected


@pytest.mark.parametrize("error", [MemoryError, ZeroDivisionError])
def test_a_failing_encoding_harms_no_other_request(folder_of, monkeypatch, error):
    encode, llm = TowerRunner.encode, LLM(folder_of("llava"), **SMALL)
    good, bad = (prompt_of("llava", [image]) for image in (IMAGES[0], np.zeros((9, 9, 3), np.uint8)))
    expected = {"good": outcome(llm, good), "text": bits(complete(llm, "Hello", **PARAMS))}

    def failing(runner, item, seconds_left):
        if not item.data.any():
            next(encode(runner, item, lambda: 0))  # which leaves the back end in the middle of a pass
            raise error
        return (yield from encode(runner, item, seconds_left))

    monkeypatch.setattr(TowerRunner, "encode", failing)
    engine = LLMEngine.from_engine_args(EngineArgs(model=str(folder_of("llava")), **SMALL))
    for name, prompt in {"text": "Hello", "bad": bad, "good": good}.items():
        engine.add_request(name, prompt, SamplingParams(**PARAMS))
    assert finish(engine) == expected
    with pytest.raises(HeadraceError, match="request's media"):
        run(llm, [bad])
    assert outcome(llm, good) == expected["good"]
