"""A model's own head for multi-token prediction drafts as its twin does, and changes no output."""

import functools
import logging
import shutil

import numpy as np
import pytest
import torch
from support.checkpoints import copy_checkpoint, edit_tensors
from support.draft_heads import Twin, as_last_layer
from support.engines import open_engine
from support.gguf_files import write_gguf
from support.scoring import bits, complete, random_tokens

from headrace import LLM, ModelError, OptionError, SamplingParams
from headrace.core.batch import Batch, Chunk, Readout
from headrace.engine import head_plan
from headrace.loading import draft_head
from headrace.scheduler.cost import StepCost
from headrace.scheduler.speculation import Speculator

NONE, MTP = {"method": "none"}, {"method": "mtp"}
FAMILIES = ["qwen3-next", "qwen3.5", "qwen3.5-moe", "qwen4", "qwen4-moe"]
SMALL = {"num_threads": 1, "kv_cache_tokens": 1024}
PROMPTS = [random_tokens(20 + 23 * index, seed=index % 2) for index in range(4)]
PARAMS = [
    SamplingParams(**{"logprobs": 2, "max_tokens": 40, "seed": 3, "temperature": 0, "ignore_eos": True} | settings)
    for settings in (
        {},
        {"temperature": 0.8, "n": 2},
        {"repetition_penalty": 1.2, "prompt_logprobs": 1},
        {"max_tokens": 4},
    )
]


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return functools.cache(lambda name: Twin(tmp_path_factory.mktemp("head"), name))


@pytest.fixture(autouse=True)
def _estimated_costs(monkeypatch):
    """The counts of drafts would otherwise depend on how busy the machine is."""
    monkeypatch.setattr(StepCost, "learn", lambda *_: None)


@pytest.fixture
def cheap_head(monkeypatch):
    """A tiny model's step is all overhead, so its head would cost as much as it does."""
    monkeypatch.setattr(head_plan.HeadPlan, "cost", 0.1)


def outcomes(llm):
    return [bits(one) for result in llm.generate(PROMPTS, PARAMS, use_tqdm=False) for one in result.outputs]


def head_logits(model, token_ids, states):
    engine = open_engine(model, speculative_config=MTP, dtype="float32", **SMALL)
    chunk = Chunk(token_ids[1:], 0, [list(range(8))], inputs=states.numpy().tobytes())
    readouts = [Readout(row, None, returns_row=True) for row in range(len(token_ids) - 1)]
    return np.array(engine.scheduler.speculator.drafter._backend.step(Batch([chunk], readouts)))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_heads_logits_match_its_twin(twin, name):
    ours, tokens = twin(name), random_tokens(50)
    logits = head_logits(ours.folder, tokens, ours.states(tokens[:-1])[0])
    np.testing.assert_allclose(logits, ours.logits(tokens), atol=2e-4)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen4"])
def test_each_draft_is_the_twins(twin, name, monkeypatch, cheap_head):
    """So the head gets the right state beside each token, after drafts that were accepted and others that were not."""
    ours, rounds, learn = twin(name), [], Speculator.learn

    def recording(self, sequence, drafts, num_run, num_accepted):
        rounds.append((sequence.token_ids[: -1 - num_accepted], list(drafts), num_accepted))
        learn(self, sequence, drafts, num_run, num_accepted)

    monkeypatch.setattr(Speculator, "learn", recording)
    with LLM(ours.folder, speculative_config=MTP, dtype="float32", max_num_batched_tokens=16, **SMALL) as llm:
        complete(llm, PROMPTS[1], max_tokens=36, ignore_eos=True)
    assert any(num_accepted > 1 for _, _, num_accepted in rounds)
    assert any(num_accepted < len(drafts) for _, drafts, num_accepted in rounds)
    for tokens, drafts, _ in rounds:
        if drafts:
            logits = ours.logits(tokens + drafts[:-1], len(drafts) - 1)
            assert list(logits[-len(drafts) :].argmax(1)) == drafts


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in FAMILIES),
        ("qwen3.5", {"kv_cache_tokens": 176, "max_num_batched_tokens": 19, "quantization": "int4"}),
        ("qwen3.5", {"backend": "reference"}),
        ("qwen3.5-moe", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("qwen4-moe", {"context_parallel_size": 2}),
    ],
    ids=str,
)
def test_drafts_are_accepted_and_outputs_keep_their_bits(twin, cheap_head, name, options):
    folder, unsplit = twin(name).folder, {key: value for key, value in options.items() if "parallel" not in key}
    with LLM(folder, speculative_config=NONE, **SMALL | unsplit) as plain:
        expected = outcomes(plain)
    with LLM(folder, speculative_config=MTP, **SMALL | options) as llm:
        for _ in range(1 if "backend" in options else 2):  # again from the prefix cache
            before = llm.stats()["num_accepted_draft_tokens"]
            assert outcomes(llm) == expected
            assert llm.stats()["num_accepted_draft_tokens"] - before > 20
        stats = llm.stats()
    assert stats["num_accepted_draft_tokens"] < stats["num_draft_tokens"]
    assert stats["num_cached_tokens"]
    assert stats["num_preemptions"] or "kv_cache_tokens" not in options


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_text_beyond_the_window_and_the_heads_step(twin, monkeypatch, backend):
    monkeypatch.setattr(draft_head, "WINDOW", 20)
    monkeypatch.setattr(head_plan, "MAX_ROWS", 12)
    outputs = []
    for config in (NONE, MTP):
        with LLM(twin("qwen3.5").folder, speculative_config=config, backend=backend, dtype="float32", **SMALL) as llm:
            outputs.append(complete(llm, PROMPTS[3], max_tokens=120, ignore_eos=True).token_ids)
            num_accepted = llm.stats()["num_accepted_draft_tokens"]
    assert outputs[0] == outputs[1]
    assert num_accepted > 30


@pytest.mark.parametrize(
    ("name", "architecture"), [("qwen3.5", "qwen35"), ("qwen3.5-moe", "qwen35moe"), ("qwen3-next", "qwen3next")]
)
def test_a_gguf_file_has_its_head_inside_or_beside_it(twin, tmp_path, name, architecture):
    ours, tokens = twin(name), random_tokens(30)
    metadata = {f"{architecture}.nextn_predict_layers": 1}
    inside, _ = write_gguf(as_last_layer(ours.folder, tmp_path / "renamed"), tmp_path / "inside", metadata=metadata)
    headless = copy_checkpoint(ours.folder, tmp_path / "headless")
    edit_tensors(headless, lambda tensors: [tensors.pop(key) for key in list(tensors) if key.startswith("mtp.")])
    alone, _ = write_gguf(headless, tmp_path / "beside")
    with pytest.raises(OptionError, match="has no head"):
        LLM(alone, speculative_config=MTP, **SMALL)
    shutil.copy(inside, alone.with_name(f"mtp-{alone.name}"))
    for path in (inside, alone):
        logits = head_logits(path, tokens, ours.states(tokens[:-1])[0])
        np.testing.assert_allclose(logits, ours.logits(tokens), atol=2e-4)


def test_by_default_a_head_drafts_if_it_pays(twin, monkeypatch):
    def run(**options):
        with LLM(twin("qwen3.5").folder, **SMALL, **options) as llm:
            output = complete(llm, PROMPTS[0], max_tokens=30, temperature=1, seed=1, logprobs=1, ignore_eos=True)
            return bits(output), llm.stats()["num_accepted_draft_tokens"], llm.stats()["fingerprint"]

    plain, costly = run(speculative_config=NONE), run()
    monkeypatch.setattr(head_plan.HeadPlan, "cost", 0.1)
    cheap = run()
    assert plain[::2] == costly[::2] == cheap[::2]
    assert costly[1] < 3 < 10 < cheap[1]
    monkeypatch.setattr(head_plan.HeadPlan, "num_bytes", 1 << 50)
    assert run() == costly


def _one_expert(tensors):
    tensors["mtp.layers.0.mlp.experts.3.up_proj.weight"] = torch.zeros(2, 2)


@pytest.mark.parametrize(
    "damage",
    [
        lambda tensors: tensors.pop("mtp.norm.weight"),
        lambda tensors: tensors.update({"mtp.fc.weight": torch.zeros(5, 7)}),
        lambda tensors: tensors.update({"mtp.fc.weight": tensors["mtp.fc.weight"].to(torch.int32)}),
        lambda tensors: tensors["mtp.layers.0.self_attn.o_proj.weight"].fill_(torch.nan),
        _one_expert,
    ],
    ids=["missing", "misshapen", "integers", "nan", "a stray expert"],
)
def test_a_broken_head_fails_only_a_load_that_asks_for_it(twin, tmp_path, cheap_head, caplog, damage):
    sound = twin("qwen3.5-moe").folder
    edit_tensors(folder := copy_checkpoint(sound, tmp_path / "broken"), damage)
    options = SMALL | {"quantization": "int8"}
    with caplog.at_level(logging.WARNING, "headrace"), LLM(folder, **options) as llm, LLM(sound, **options) as other:
        assert bits(complete(llm, PROMPTS[0], logprobs=1)) == bits(complete(other, PROMPTS[0], logprobs=1))
    assert caplog.text.count("draft head is left out") == 1
    with pytest.raises(ModelError, match=r"mtp\."):
        LLM(folder, speculative_config=MTP, **options)


def test_a_head_that_gives_nan_is_soon_left_alone(twin, tmp_path, cheap_head):
    folder = copy_checkpoint(twin("qwen3.5").folder, tmp_path / "nan")
    edit_tensors(folder, lambda tensors: tensors["mtp.norm.weight"].fill_(torch.nan))
    with LLM(folder, speculative_config=MTP, **SMALL) as llm:
        assert len(complete(llm, PROMPTS[0], max_tokens=60, ignore_eos=True).token_ids) == 60
        assert llm.stats()["num_draft_tokens"] == 0
        assert llm._engine.client.core.scheduler.speculator.drafter._usual_chances[0] < 0.5


def test_the_method_is_checked(twin, tiny):
    folder = twin("qwen3.5").folder
    with LLM(folder, speculative_config={"method": "qwen3_5_mtp", "num_speculative_tokens": 1}, **SMALL) as llm:
        complete(llm, PROMPTS[0])
        assert len(llm.stats()["num_accepted_by_position"]) == 1
    with pytest.raises(OptionError, match="names the model 'other'"):
        LLM(folder, speculative_config=MTP | {"model": "other"})
    for name in ("qwen2", "qwen3.5"):
        with pytest.raises(OptionError, match="has no head"):
            LLM(tiny(name), speculative_config=MTP)


def test_an_update_renews_the_head_or_goes_without(twin, cheap_head):
    ours = twin("qwen3.5")
    unasked, asked = LLM(ours.folder, **SMALL), LLM(ours.folder, **SMALL, speculative_config=MTP)
    expected = complete(unasked, PROMPTS[0], max_tokens=8, temperature=0).token_ids
    unasked.update_weights(ours.model)  # of which transformers has left the head out
    with pytest.raises(ModelError, match=r"not been changed.*no head"):
        asked.update_weights(ours.model)
    asked.update_weights(ours.folder)
    for llm in (unasked, asked):
        assert complete(llm, PROMPTS[0], max_tokens=8, temperature=0).token_ids == expected
    assert asked.stats()["num_accepted_draft_tokens"] > 0
