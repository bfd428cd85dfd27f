"""Slots, the prefix cache, bad adapters, and serving them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.adapters import write_adapter
from support.checkpoints import edit_json, write_tiny
from support.commands import headrace
from support.scheduling import FakeBackend, make_scheduler
from support.scoring import random_tokens
from support.servers import HI, Server

from headrace import LLM, GenerationError, LoRARequest, RequestError, SamplingParams
from headrace.core.adapters import AdapterRef
from headrace.core.request import Request
from headrace.scheduler.cache.adapter_slots import AdapterSlots
from headrace.scheduler.sequence import TokenSequence

PROMPT = random_tokens(50)
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def root(tiny, tmp_path_factory):
    """Three LoRA adapters a, b and c, and a tuned prompt. Do not alter them."""
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate("abc"):
        write_adapter(tiny("qwen2"), folder / name, seed=seed, target_modules=["q_proj", "down_proj"], size=2)
    write_adapter(tiny("qwen2"), folder / "tuned", virtual_tokens=20)
    return folder


@pytest.fixture
def copy(root, tmp_path):
    return shutil.copytree(root / "a", tmp_path / "an adapter é")


@pytest.fixture
def llm(tiny):
    return LLM(tiny("qwen2"), enable_lora=True, max_loras=2)


def run(llm, folder, name="x"):
    return llm.generate(PROMPT, GREEDY, lora_request=folder and LoRARequest(name, 1, folder), use_tqdm=False)[0]


def test_slots_go_to_the_least_recently_used(llm, root):
    loads = []
    for name in ["a", "b", "a", "tuned", "c", "a", "b"]:
        run(llm, root / name)
        loads.append(llm.stats()["num_adapter_loads"])
    assert loads == [1, 2, 2, 2, 3, 3, 4]


def test_prefixes_go_by_content(llm, root, copy):
    first = run(llm, root / "a", "one")
    assert [run(llm, folder).num_cached_tokens for folder in (None, root / "b", root / "tuned", copy)] == [0, 0, 0, 48]
    assert run(llm, root / "tuned").num_cached_tokens == 64 - 20
    shutil.copy(root / "c" / WEIGHTS, copy)
    changed = run(llm, copy)
    assert (changed.num_cached_tokens, changed.outputs) == (0, run(llm, root / "c").outputs) != (0, first.outputs)


def test_waiting_for_a_slot_is_fair():
    """Requests for adapters that have a slot go ahead, but never for the slot that is draining."""
    scheduler = make_scheduler(adapters=AdapterSlots(2, lambda *_: None))
    for index, name in enumerate(["a", "b", "c", "a", "b", None, "d"]):
        adapter = name and AdapterRef(name, b"", "", name)
        scheduler.add(
            TokenSequence(Request(id=index, prompt_token_ids=[1], max_tokens=9, adapter=adapter), scheduler.max_length)
        )
    running = []
    for finished in (0, 2, 1, 4, None):
        scheduler.schedule()
        running.append(sorted(scheduler.queues.running))
        scheduler.remove(finished)
    assert running == [[0, 1, 4, 5], [1, 2, 4, 5], [1, 3, 4, 5], [3, 4, 5], [3, 5, 6]]


@pytest.mark.parametrize(("priority", "expected"), [(-1, [1, 2, 4]), (0, [0, 3, 4]), (1, [0, 1, 2, 3])])
def test_an_urgent_request_takes_a_slot_that_only_less_urgent_ones_hold(priority, expected):
    scheduler, backend = make_scheduler(adapters=AdapterSlots(2, lambda *_: None)), FakeBackend()
    for index, (name, own) in enumerate([("a", 0), ("b", 1), ("b", 1), ("a", 2), ("c", priority)]):
        adapter = AdapterRef(name, b"", "", name)
        request = Request(id=index, prompt_token_ids=[1], max_tokens=50, adapter=adapter, priority=own)
        scheduler.add(TokenSequence(request, scheduler.max_length))
        for _ in range(4):
            scheduler.update(backend.step(scheduler.schedule()))
    assert sorted(scheduler.queues.running) == expected
    assert scheduler.num_preemptions == (2 if priority < 1 else 0)


def setting(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


def tensors(edit):
    return lambda folder: save_file(
        edit({key: one.clone() for key, one in load_file(folder / WEIGHTS).items()}), folder / WEIGHTS
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (setting(use_dora=True), "'use_dora' to True"),
        (setting(peft_type="PREFIX_TUNING"), "peft_type must be .*PREFIX_TUNING"),
        (setting(lora_bias=True), "lora_bias"),
        (setting(init_lora_weights="pissa"), "pissa"),
        (setting(trainable_token_indices=[1]), "trainable_token_indices"),
        (setting(layer_replication=[[0, 1]]), "layer_replication"),
        (setting(alora_invocation_tokens=[1]), "alora_invocation_tokens"),
        (setting(use_a_later_lora=True), "use_a_later_lora"),
        (setting(later_lora_config={"on": 1}), "later_lora_config"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{% if %}"), "not valid Jinja"),
        (setting(r=64), "rank 64, but max_lora_rank is 16. Raise that to 64"),
        (setting(r=8), r"\[4, \d+\], where .* \[8, \d+\]"),
        (setting(lora_alpha="16"), "alpha of .* but is '16'"),
        (setting(rank_pattern={"(?<!x)q_proj": 1}), "each key of rank_pattern"),
        (setting(rank_pattern={"a{" + "9" * 5000 + "}": 1}), "each key of rank_pattern"),
        (setting(rank_pattern={"(?x:(.+) +!)": 1, "down_proj": 99}), "rank 99"),
        (setting(target_modules=["q_proj", "v_proj"]), "nothing for model.layers.0.self_attn.v_proj"),
        (setting(alpha_pattern={"[": 1}), "each key of alpha_pattern"),
        (lambda folder: (folder / "adapter_config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "adapter_config.json").unlink(), "has no adapter_config.json"),
        (lambda folder: (folder / WEIGHTS).unlink(), f"has no {WEIGHTS}"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]), "truncated or damaged"),
        (shutil.rmtree, "There is no folder"),
        (tensors(lambda old: {}), "no tensors"),
        (
            tensors(lambda old: {key: one for key, one in old.items() if "lora_B" not in key}),
            "lacks the tensor .*lora_B",
        ),
        (tensors(lambda old: {key: one / 0 for key, one in old.items()}), "not finite"),
        (tensors(lambda old: {key: one.int() for key, one in old.items()}), "'int32'"),
        (
            tensors(lambda old: old | {"base_model.model.model.norm.weight": torch.ones(72)}),
            "model.norm.weight' is not for",
        ),
    ],
)
def test_a_bad_adapter_is_named_while_others_run(llm, root, copy, damage, message):
    stream = llm.stream(PROMPT, GREEDY, lora_request=LoRARequest("good", 2, root / "b"))
    deltas = [next(stream)]
    damage(copy)
    with pytest.raises(RequestError, match=f"The adapter 'bad' cannot be used. .*{message}"):
        run(llm, copy, "bad")
    assert [token for delta in (*deltas, *stream) for token in delta.token_ids] == run(llm, root / "b").outputs[
        0
    ].token_ids


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("qwen2", {"hidden_size": 96}, r"call for \[96, 4\]"),
        ("qwen2", {"num_hidden_layers": 3}, "has nothing for model.layers.2"),
        ("qwen2", {"num_hidden_layers": 1}, "layers.1.* is not for"),
        ("neox", {}, "is not for"),
    ],
)
def test_an_adapter_for_another_base(root, tmp_path, name, sizes, message):
    with pytest.raises(RequestError, match=f"{message}.* the model that it was trained on"):
        run(LLM(write_tiny(tmp_path, name, **sizes), enable_lora=True), root / "a")


def test_bad_requests(qwen, tiny, root):
    with pytest.raises(RequestError, match="enable_lora=True"):
        run(qwen, root / "a")
    short = LLM(tiny("qwen2"), enable_lora=True, max_model_len=60)
    with pytest.raises(RequestError, match="70 tokens, with its adapter's 20, but"):
        run(short, root / "tuned")
    for given, message in (("a", "must be a headrace.LoRARequest"), ([None] * 2, "1 prompts but 2 lora_requests")):
        with pytest.raises(RequestError, match=message):
            short.generate("A", lora_request=given)


def test_files_that_vanish_while_a_request_waits_fail_only_that_one(llm, root, copy):
    stream = llm.stream(PROMPT, GREEDY, lora_request=LoRARequest("gone", 1, copy))
    shutil.rmtree(copy)
    with pytest.raises(GenerationError, match="'gone' cannot be used"):
        list(stream)
    assert len({repr(run(llm, root / name).outputs) for name in "abc"}) == 3


def test_other_ways_to_save_it(llm, root, copy):
    torch.save(load_file(copy / WEIGHTS), copy / "adapter_model.bin")
    (copy / WEIGHTS).unlink()
    config = copy / "adapter_config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert run(llm, copy).outputs == run(llm, root / "a").outputs


def test_a_hub_name(tiny, root, tmp_path):
    """From the hub's cache, with the network off."""
    repository = tmp_path / "models--owner--adapter"
    shutil.copytree(root / "a", repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    command = "generate", tiny("qwen2"), "-p", "A", "--temperature", 0, "--max-tokens", 8, "--download-dir", tmp_path
    named, local = (
        headrace(*command, "--lora", path, env={"HF_HUB_OFFLINE": "1"})[:2] for path in ("owner/adapter", root / "a")
    )
    assert named == local == (0, local[1])


def test_the_commands(llm, tiny, root, tmp_path):
    flags = "--temperature", 0, "--max-tokens", 8
    (expected,) = llm.generate("A", GREEDY, lora_request=LoRARequest("a", 1, root / "a"), use_tqdm=False)[0].outputs
    assert headrace("generate", tiny("qwen2"), "-p", "A", "--lora", root / "a", *flags)[1] == expected.text + "\n"
    (tmp_path / "in").write_text(json.dumps({"url": "/v1/completions", "body": {"model": "a", "prompt": "A"}}))
    batch = (
        "run-batch",
        tiny("qwen2"),
        "-i",
        tmp_path / "in",
        "-o",
        tmp_path / "out",
        "--lora-modules",
        f"a={root / 'a'}",
    )
    assert "need --enable-lora" in headrace(*batch)[2]
    headrace(*batch, "--enable-lora", *flags)
    assert json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"][0]["text"] == expected.text


def test_serving(llm, tiny, root, copy, server):
    modules = f"a={root / 'a'}", json.dumps({"name": "tuned", "path": str(root / "tuned")})
    flags = "--enable-lora", "--max-loras", 1, "--lora-root", copy.parent, "--lora-modules", *modules
    (copy.parent / "link").symlink_to(root / "b")
    with Server(tiny("qwen2"), *flags) as running:

        def text(model):
            reply = running.post(
                "/v1/completions", model=model, prompt=PROMPT, temperature=0, max_tokens=8, ignore_eos=True
            )
            assert (reply["model"], reply["usage"]["prompt_tokens"]) == (model, len(PROMPT))
            return reply["choices"][0]["text"]

        def status(route, **body):
            return running.http.post(f"/v1/{route}_lora_adapter", json=body).status_code

        expected = [run(llm, folder).outputs[0].text for folder in (None, root / "a", root / "tuned", root / "c")]
        assert [text(name) for name in ("m", "a", "tuned")] == expected[:3]
        assert running.openai.chat.completions.create(model="a", messages=HI, max_tokens=2).model == "a"
        assert [(one.id, one.parent) for one in running.openai.models.list()] == [
            ("m", None),
            ("a", "m"),
            ("tuned", "m"),
        ]
        for path in (str(root / "b"), "link", "..", "owner/name", "a\0", "x" * 5000):
            assert status("load", lora_name="b", lora_path=path) == 400
        assert [status("load", lora_name=name, lora_path=copy.name) for name in ("m", "a", "", "new")] == [
            400,
            400,
            400,
            200,
        ]
        assert text("new") == expected[1]
        shutil.copy(root / "c" / WEIGHTS, copy)
        assert (status("load", lora_name="new", lora_path=str(copy), load_inplace=True), text("new")) == (
            200,
            expected[3],
        )
        assert [status("unload", lora_name=name) for name in ("new", "new", "m")] == [200, 404, 404]
        assert running.http.post("/v1/completions", json={"model": "new", "prompt": "A"}).status_code == 404
    assert server.http.post("/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": "a"}).status_code == 404
