"""Embeddings, classifiers, reward heads and rerankers, in Python and over HTTP."""

import contextlib

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from support.checkpoints import END_OF_TEXT, copy_checkpoint, edit_json, edit_tensors, write_tiny
from support.encoders import write_modules
from support.scoring import PROSE
from support.servers import HI, Server

from headrace import LLM, ModelError, PoolingParams, RequestError

TEXTS = [PROSE[:200], "a", PROSE[:70]]


def hidden_states(folder, text, *, causal=True):
    tokens = torch.tensor([list(text.encode())])
    mask = None if causal else torch.zeros(1, 1, tokens.shape[1], tokens.shape[1])
    with torch.no_grad():
        return transformers.AutoModel.from_pretrained(folder)(tokens, attention_mask=mask).last_hidden_state[0].numpy()


def embeddings(llm, texts=TEXTS, **params):
    return [result.outputs.embedding for result in llm.embed(texts, pooling_params=PoolingParams(**params))]


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_the_last_token_normalised(tiny, name):
    llm = LLM(tiny(name), runner="pooling", dtype="float32")
    last = [hidden_states(tiny(name), text)[-1] for text in TEXTS]
    np.testing.assert_allclose(embeddings(llm), list(map(unit, last)), atol=1e-4)
    np.testing.assert_allclose(embeddings(llm, dimensions=9), [unit(row[:9]) for row in last], atol=1e-4)
    assert llm.embed(TEXTS[0])[0].num_cached_tokens == 192
    assert [one.outputs.score for one in llm.score("a", TEXTS)] == pytest.approx(
        [unit(last[1]) @ unit(row) for row in last], abs=1e-4
    )


@pytest.mark.parametrize("causal", [True, False])
def test_sentence_transformers_pooling(qwen_copy, causal):
    flags = ["lasttoken", "mean_tokens", "cls_token", "max_tokens", "weightedmean_tokens", "mean_sqrt_len_tokens"]
    write_modules(qwen_copy, ("Transformer", {}), ("Pooling", {f"pooling_mode_{flag}": True for flag in flags}))
    expected = [
        np.concatenate(
            [h[0], h.max(0), h.mean(0), h.sum(0) / len(h) ** 0.5, np.average(h, 0, np.arange(len(h)) + 1), h[-1]]
        )
        for h in (hidden_states(qwen_copy, text, causal=causal) for text in TEXTS)
    ]
    edit_json(qwen_copy / "config.json", is_causal=causal)
    ours = embeddings(LLM(qwen_copy, dtype="float32"))
    np.testing.assert_allclose(ours, expected, atol=1e-3)
    chunked = LLM(qwen_copy, dtype="float32", max_num_batched_tokens=7, num_threads=3)
    assert embeddings(chunked) == embeddings(chunked) == ours
    assert embeddings(LLM(transformers.AutoModel.from_pretrained(qwen_copy), dtype="float32")) == ours


def test_a_base_model_without_prefixes_embeds(tiny, tmp_path):
    transformers.AutoModel.from_pretrained(tiny("qwen3")).save_pretrained(tmp_path)
    assert embeddings(LLM(tmp_path, tokenizer=tiny("qwen3"))) == embeddings(LLM(tiny("qwen3"), runner="pooling"))


@pytest.mark.parametrize(("name", "num_labels"), [("qwen2", 3), ("qwen3-moe", 1), ("neox", 2)])
def test_sequence_classification(tmp_path, name, num_labels):
    write_tiny(tmp_path, name, kind="SequenceClassification", num_labels=num_labels, pad_token_id=END_OF_TEXT)
    llm, model = (
        LLM(tmp_path, dtype="float32"),
        transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path),
    )
    (result,) = llm.classify("query, text<|endoftext|>")
    with torch.no_grad():
        logits = model(torch.tensor([result.prompt_token_ids])).logits[0]
    np.testing.assert_allclose(
        result.outputs.probs, logits.softmax(0) if num_labels > 1 else logits.sigmoid(), atol=1e-4
    )
    raw = llm.classify("query, text", pooling_params=PoolingParams(use_activation=False))[0].outputs.probs
    np.testing.assert_allclose(raw, logits, atol=1e-3)
    if num_labels < 3:
        assert llm.score("query,", " text")[0].outputs.score == result.outputs.probs[-1]


@pytest.mark.parametrize(
    ("architecture", "num_labels"), [("Qwen2ForRewardModel", 1), ("Qwen2ForProcessRewardModel", 2)]
)
def test_reward_heads(tiny, qwen_copy, architecture, num_labels):
    torch.manual_seed(0)
    head = torch.nn.Sequential(torch.nn.Linear(72, 72), torch.nn.ReLU(), torch.nn.Linear(72, num_labels))
    edit_tensors(qwen_copy, lambda tensors: tensors.update(head.state_dict(prefix="score.")))
    edit_json(qwen_copy / "config.json", architectures=[architecture], step_tag_id=ord("."))
    scores = head(torch.tensor(hidden_states(tiny("qwen2"), "One. Two. "))).detach()
    llm = LLM(qwen_copy, dtype="float32", max_num_batched_tokens=3)
    expected = scores if num_labels == 1 else scores[[3, 8]].softmax(1)
    np.testing.assert_allclose(llm.reward("One. Two. ")[0].outputs.data, expected, atol=1e-4)


@pytest.fixture
def reranker(tiny, tmp_path):
    folder = copy_checkpoint(tiny("qwen3"), tmp_path / "Tiny-Reranker")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["no", "yes"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_a_reranker_compares_yes_with_no(reranker):
    llm = LLM(reranker, dtype="float32")
    (result,) = llm.score("q", "d", instruction="Find it")
    prompt = llm.get_tokenizer().decode(result.prompt_token_ids)
    assert prompt.endswith(
        "<Instruct>: Find it\n<Query>: q\n<Document>: d<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(reranker)(
            torch.tensor([result.prompt_token_ids])
        ).logits
    assert result.outputs.score == pytest.approx((logits[0, -1, 264] - logits[0, -1, 263]).sigmoid().item(), abs=1e-4)
    as_in_vllm = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["no", "yes"]}
    assert (
        LLM(reranker, dtype="float32", hf_overrides=as_in_vllm).score(prompt[:40], prompt[40:])[0].outputs
        == result.outputs
    )


@pytest.mark.parametrize(("name", "scores"), [("Tiny-Reranker", True), ("Tiny", False)])
def test_a_folder_in_the_hub_cache_goes_by_its_repository_s_name(reranker, tmp_path, name, scores):
    folder = copy_checkpoint(reranker, tmp_path / "rerankers" / f"models--ours--{name}" / "snapshots" / ("a" * 40))
    with contextlib.nullcontext() if scores else pytest.raises(RequestError, match="cannot score"):
        assert LLM(folder).score("q", "d")[0].outputs == LLM(reranker).score("q", "d")[0].outputs


def test_a_model_says_what_it_can_do(qwen, qwen_copy):
    with pytest.raises(RequestError, match=r"cannot embed: it can generate.*runner='pooling'"):
        qwen.embed("a")
    edit_json(qwen_copy / "config.json", is_causal=False)
    llm = LLM(qwen_copy)
    for ask in (lambda: llm.generate("a"), lambda: llm.chat(HI), lambda: llm.classify("a")):
        with pytest.raises(RequestError, match="it can embed and score"):
            ask()
    with pytest.raises(RequestError, match="1 to 72"):
        embeddings(llm, dimensions=73)
    write_modules(qwen_copy, ("Router", {}))
    with pytest.raises(ModelError, match="Router"):
        LLM(qwen_copy)


def test_embeddings_over_http(tiny):
    expected = embeddings(LLM(tiny("qwen3"), runner="pooling"), dimensions=8)
    with Server(tiny("qwen3"), "--runner", "pooling") as server:
        reply = server.openai.embeddings.create(model="m", input=TEXTS, dimensions=8)
        assert ([one.embedding for one in reply.data], reply.usage.prompt_tokens) == (expected, 271)
        assert server.post("/v1/embeddings", input=[97], dimensions=8)["data"][0]["embedding"] == expected[1]
        refused = server.http.post("/v1/chat/completions", json={"messages": HI})
        assert (refused.status_code, "it can embed" in refused.text) == (400, True)


def test_scores_over_http(reranker):
    llm = LLM(reranker)
    scores = [result.outputs.score for result in llm.score("q", TEXTS)]
    assert [result.outputs.score for result in llm.score("q", np.array(TEXTS))] == scores
    with Server(reranker) as server:
        assert [one["score"] for one in server.post("/score", text_1="q", text_2=TEXTS)["data"]] == scores
        best = server.post("/v1/rerank", query="q", documents=TEXTS, top_n=2)["results"]
        assert [(one["relevance_score"], one["document"]["text"]) for one in best] == sorted(
            zip(scores, TEXTS, strict=True)
        )[:0:-1]
        (classified,) = server.post("/classify", input="a")["data"]
        assert classified["probs"] == llm.classify("a")[0].outputs.probs
        assert classified["label"] == ("no", "yes")[np.argmax(classified["probs"])]
        assert server.http.post("/v1/rerank", json={"query": "q", "documents": [1]}).status_code == 400
