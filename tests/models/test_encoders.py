"""BERT and its relatives, as embedders, cross-encoders and classifiers."""

import functools
import json

import gguf
import numpy as np
import pytest
from support.adapters import write_adapter
from support.checkpoints import copy_checkpoint, edit_json, edit_tensors
from support.encoders import CONFIGS, CONTEXT, MINILM, MS_MARCO, their_outputs, write_encoder, write_encoder_gguf
from support.scoring import PROSE
from support.servers import Server

from headrace import LLM, ModelError, OptionError, PoolingParams, RequestError
from headrace.weights.files import ModelFiles

TEXTS = [PROSE[:190], "a", "", PROSE[40:100]]
QUERY = "What turns?"
PAIRS = [(QUERY, text) for text in TEXTS]
RAW = PoolingParams(use_activation=False)
CLASSIFIER = "SequenceClassification"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return functools.cache(lambda *args, **config: write_encoder(tmp_path_factory.mktemp("encoder"), *args, **config))


def load(model, **options):
    return LLM(model, **{"dtype": "float32", "num_threads": 1} | options)


def arrays(llm, texts=TEXTS, task=None, **keywords):
    return [result.outputs.data for result in llm.encode(texts, pooling_task=task, **keywords)]


def scores(llm, documents=TEXTS, query=QUERY, **keywords):
    return [result.outputs.score for result in llm.score(query, documents, **keywords)]


def assert_close(ours, theirs, atol=2e-4):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=atol)


@pytest.mark.parametrize("kind", ["", "MaskedLM"])
@pytest.mark.parametrize("name", CONFIGS)
def test_an_encoder_without_other_files_gives_the_mean_of_its_states(encoder, name, kind):
    llm, states = load(encoder(name, kind)), their_outputs(encoder(name, kind), TEXTS)
    assert_close(arrays(llm, task="token_embed"), states)
    assert_close(arrays(llm), [rows.mean(axis=0) for rows in states])
    assert llm.stats()["max_model_len"] == CONTEXT


@pytest.mark.parametrize("name", CONFIGS)
def test_a_cross_encoder_reads_pairs_with_their_token_types(encoder, name):
    folder = encoder(name, CLASSIFIER, num_labels=1)
    llm, logits = load(folder), np.concatenate(their_outputs(folder, PAIRS, CLASSIFIER))
    assert_close(scores(llm, pooling_params=RAW), logits)
    assert_close(scores(llm), 1 / (1 + np.exp(-logits)))


def test_a_classifier_takes_texts_and_pairs(encoder):
    folder, inputs = encoder("bert", CLASSIFIER, num_labels=3), [*TEXTS, *PAIRS]
    expected = [np.exp(row) / np.exp(row).sum() for row in their_outputs(folder, inputs, CLASSIFIER)]
    assert_close([result.outputs.probs for result in load(folder).classify(inputs)], expected)


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert"])
def test_tokens_are_classified(encoder, name):
    folder = encoder(name, "TokenClassification", num_labels=5)
    assert_close(arrays(load(folder), pooling_params=RAW), their_outputs(folder, TEXTS, "TokenClassification"))


@pytest.mark.parametrize("limit", [-1, 40, 41])
@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_a_pair_is_cut_from_its_longer_side(encoder, name, limit):
    folder = encoder(name, CLASSIFIER, num_labels=1)
    lengths = [(3, 300), (300, 3), (30, 35), (35, 30), (30, 30), (18, 19), (20, 0), (90, 150)]
    pairs = [("q " * first, "d " * second) for first, second in lengths]
    queries, documents = zip(*pairs, strict=True)
    ours = scores(load(folder), documents, queries, truncate_prompt_tokens=limit, pooling_params=RAW)
    assert_close(ours, np.concatenate(their_outputs(folder, pairs, CLASSIFIER, CONTEXT if limit == -1 else limit)))


def test_a_long_text_is_refused_with_its_index_unless_it_may_be_cut(encoder):
    folder, texts = encoder("bert"), ["a", "b", "c " * 300]
    with pytest.raises(RequestError, match=r"^Prompt 2: .* 302 tokens.* is 200 tokens.*truncate_prompt_tokens=-1"):
        load(folder).embed(texts)
    with pytest.raises(RequestError, match=r"^Document 2: .* 304 tokens"):
        load(encoder("bert", CLASSIFIER, num_labels=1)).score("q", texts)
    expected = [rows.mean(axis=0) for rows in their_outputs(folder, texts, max_length=CONTEXT)]
    assert_close(arrays(load(folder), texts, truncate_prompt_tokens=-1), expected)
    assert_close(arrays(load(folder, pooler_config={"truncate_prompt_tokens": -1}), texts), expected)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_the_bits_depend_on_the_text_alone(encoder, quantization):
    def bits(llm, texts=TEXTS):
        return scores(llm, texts) + [array.tobytes() for array in arrays(llm, texts)]

    embedder, scorer = encoder("roberta"), encoder("bert", CLASSIFIER, num_labels=1)
    for folder in (embedder, scorer):
        llm = LLM(folder, quantization=quantization, num_threads=1)
        together = bits(llm)
        alone = [bits(llm, [text]) for text in TEXTS]
        assert together == [score for score, _ in alone] + [vector for _, vector in alone]
        assert bits(LLM(folder, quantization=quantization, num_threads=3, max_num_batched_tokens=16)) == together


@pytest.mark.parametrize(
    "split", [{"tensor_parallel_size": 4}, {"pipeline_parallel_size": 2}, {"context_parallel_size": 2}], ids=str
)
def test_a_split_keeps_the_bits(encoder, split):
    folder = encoder("bert", CLASSIFIER, num_labels=1)
    with LLM(folder, quantization="int8", num_threads=1, **split) as llm:
        assert scores(llm) == scores(LLM(folder, quantization="int8", num_threads=1))


@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_the_other_back_ends_agree(encoder, backend):
    for folder in (encoder("bert", CLASSIFIER, num_labels=1), encoder("roberta")):
        assert_close(scores(load(folder, backend=backend)), scores(load(folder)))


@pytest.mark.parametrize(("quantization", "least"), [("int8", 0.999), ("int4", 0.95)])
def test_quantised_embeddings_are_near(encoder, quantization, least):
    ours, exact = (arrays(LLM(encoder("bert"), quantization=one)) for one in (quantization, None))
    assert least < min(a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip(ours, exact, strict=True)) < 1


@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_an_adapter_changes_an_embedder(encoder, tmp_path, name):
    request, model = write_adapter(encoder(name), tmp_path, kind="")
    ours = arrays(load(encoder(name), enable_lora=True), task="token_embed", lora_request=request)
    assert_close(ours, their_outputs(encoder(name), TEXTS, model=model))


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert"])
def test_an_adapter_brings_a_classifier(encoder, tmp_path, name):
    base = encoder(name)
    request, model = write_adapter(base, tmp_path, kind=CLASSIFIER, task_type="SEQ_CLS", loading={"num_labels": 1})
    overrides = {"architectures": [type(model.get_base_model()).__name__], "num_labels": 1}
    ours = scores(load(base, enable_lora=True, hf_overrides=overrides), lora_request=request, pooling_params=RAW)
    assert_close(ours, np.concatenate(their_outputs(base, PAIRS, model=model)))


@pytest.mark.parametrize(
    ("name", "kind"), [("bert", ""), ("roberta", ""), ("roberta", CLASSIFIER), ("distilbert", CLASSIFIER)]
)
def test_a_gguf_file_gives_its_checkpoint_s_results(encoder, tmp_path, name, kind):
    folder = encoder(name, kind, num_labels=1)
    pooling = gguf.PoolingType.RANK if kind else gguf.PoolingType.MEAN
    llm = load(write_encoder_gguf(folder, tmp_path / "model.gguf", pooling), tokenizer=folder)
    assert_close(scores(llm), scores(load(folder)), atol=1e-6)


def test_a_gguf_classifier_that_lost_its_pooler_is_refused(encoder, tmp_path):
    with pytest.raises(ModelError, match=r"lacks cls\.weight.*original checkpoint"):
        load(write_encoder_gguf(encoder("bert", CLASSIFIER, num_labels=1), tmp_path / "model.gguf"))


def test_the_first_checkpoints_names_are_read(encoder, tmp_path):
    def rename(tensors):
        for name in list(tensors):
            old = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
            tensors[old] = tensors.pop(name)

    folder = copy_checkpoint(encoder("bert", "PreTraining"), tmp_path)
    edit_tensors(folder, rename)
    edit_json(folder / "config.json", drop=["architectures"])
    assert scores(load(folder)) == scores(load(encoder("bert", "PreTraining")))


@pytest.mark.parametrize("field", [{"position_embedding_type": "relative_key"}, {"is_decoder": True}], ids=str)
def test_a_field_that_cannot_be_honoured_is_refused(encoder, field):
    with pytest.raises(ModelError, match=next(iter(field))):
        load(encoder("bert"), hf_overrides=field)


@pytest.mark.parametrize("options", [{"runner": "generate"}, {"convert": "classify"}, {"max_model_len": 201}], ids=str)
def test_what_an_encoder_cannot_do_is_refused(encoder, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        load(encoder("roberta"), **options)


def test_what_clients_send_to_embed(encoder):
    llm = load(encoder("bert"))
    with Server(encoder("bert"), "--dtype", "float32") as server:

        def refusal(**body):
            reply = server.http.post("/v1/embeddings", json=body)
            assert reply.status_code == 400
            return reply.json()["error"]["message"]

        def embedded(**body):
            return [one["embedding"] for one in server.post("/v1/embeddings", **body)["data"]]

        results = llm.embed(texts := TEXTS[:2])
        expected = [result.outputs.embedding for result in results]
        assert embedded(input=texts, input_type="passage") == expected
        assert embedded(input=[result.prompt_token_ids for result in results]) == expected
        # LangChain's default is the ids of OpenAI's tokenizer.
        assert "check_embedding_ctx_length=False" in refusal(input=[[9906, 1917]])
        assert "check_embedding_ctx_length=False" in refusal(input=[[64, 65]])
        assert embedded(input=[[64, 65]], add_special_tokens=False) == [llm.embed([64, 65])[0].outputs.embedding]
        for size in (300, 200_000, 300_000):  # each meets another check
            assert refusal(input=["a", "b " * size, "c"]).startswith("Prompt 1: ")


def test_what_clients_send_to_rerank(encoder):
    folder, documents = encoder("bert", CLASSIFIER, num_labels=1), ["a b c d", "e " * 300]
    llm = load(folder)
    with Server(folder, "--dtype", "float32") as server:

        def ranked(**body):
            results = server.post("/v2/rerank", query="q r s", documents=documents, **body)["results"]
            return [one["relevance_score"] for one in sorted(results, key=lambda one: one["index"])]

        assert "Document 1: " in server.http.post("/v1/rerank", json={"query": "q", "documents": documents}).text
        cut = scores(llm, documents, "q r s", truncate_prompt_tokens=-1)
        assert ranked(max_tokens_per_doc=4000) == ranked(truncation=True) == ranked(truncate=True) == cut
        assert ranked(max_tokens_per_doc=2, max_tokens_per_query=1) == scores(llm, ["a b", "e e"], "q")


def test_minilm_embeds_as_sentence_transformers_does(real):
    folder, files = real(MINILM), ModelFiles(MINILM)
    for name in ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json"):
        files.require(name)
    texts = [*TEXTS, "Ünïcode, 世界 and CAPITALS", PROSE * 4]
    states, llm = their_outputs(folder, texts, max_length=256), load(folder)
    rows = arrays(llm, texts, "token_embed", pooling_params=RAW, truncate_prompt_tokens=-1)
    assert_close(rows, states, atol=0.002)
    assert len(rows[-1]) == json.loads((folder / "sentence_bert_config.json").read_text())["max_seq_length"]
    expected = [mean / np.linalg.norm(mean) for mean in (one.mean(axis=0) for one in states)]
    assert_close(arrays(llm, texts, truncate_prompt_tokens=-1), expected, atol=1e-5)
    rounded = arrays(LLM(folder, quantization="int8"), texts, truncate_prompt_tokens=-1)
    assert min(a @ b for a, b in zip(rounded, expected, strict=True)) > 0.999


def test_a_real_cross_encoder_gives_the_logits_that_its_config_asks_for(real):
    query, documents = "What turns a mill?", ["A water wheel turns the mill.", "Taxes are due in April.", PROSE * 8]
    theirs = their_outputs(real(MS_MARCO), [(query, text) for text in documents], CLASSIFIER, max_length=512)
    ours = scores(load(real(MS_MARCO)), documents, query, truncate_prompt_tokens=-1)
    assert_close(ours, np.concatenate(theirs), atol=0.002)
    assert ours[0] > 1 > -1 > ours[1]
