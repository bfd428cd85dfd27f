"""The files that sentence-transformers saves beside a model, for encoders and decoders alike."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from support.checkpoints import copy_checkpoint, edit_json
from support.encoders import their_outputs, write_encoder, write_modules
from support.servers import Server

from headrace import LLM, ModelError, PoolingParams, RequestError
from headrace.loading.sentence_files import read_sentence_files
from headrace.weights.files import ModelFiles

TEXTS = ["A Water Wheel", "turns"]
PROMPTS = {"query": "Ask: ", "document": "Text: ", "none": None}
TRANSFORMER, MEAN, NORMALIZE = ("Transformer", {}), ("Pooling", {"pooling_mode": "mean"}), ("Normalize", {})
IDENTITY = "torch.nn.modules.linear.Identity"
TEMPLATE = "{% for one in messages %}<|im_start|>{{ one.role }}:{{ one.content }}<|im_end|>{% endfor %}{{ ending }}?"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture(params=["encoder", "decoder"])
def folder(request, bert, tiny, tmp_path):
    return copy_checkpoint(bert if request.param == "encoder" else tiny("qwen3"), tmp_path)


@pytest.fixture
def language_model(tiny, tmp_path):
    folder = copy_checkpoint(tiny("qwen3"), tmp_path)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["no", "yes"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def load(folder, **options):
    return LLM(folder, dtype="float32", num_threads=1, **options)


def embeddings(llm, texts=TEXTS, **params):
    return np.array([one.outputs.embedding for one in llm.embed(texts, pooling_params=PoolingParams(**params))])


def means(folder, texts=TEXTS, **keywords):
    return np.array([rows.mean(axis=0) for rows in their_outputs(folder, texts, **keywords)])


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=3e-4)


def dense(inputs, outputs, **config):
    torch.manual_seed(outputs)
    linear = torch.nn.Linear(inputs, outputs, bias=config.get("bias", True)).requires_grad_(False)
    module = "Dense", {"in_features": inputs, "out_features": outputs, **config}, linear.state_dict(prefix="linear.")
    return module, linear


def text_of(llm, result):
    return llm.get_tokenizer().decode(result.prompt_token_ids)


def test_the_default_prompt_goes_first_unless_another_is_named(folder):
    llm = load(write_modules(folder, TRANSFORMER, MEAN, prompts=PROMPTS, default_prompt_name="document"))
    documents, queries = (means(folder, [PROMPTS[name] + text for text in TEXTS]) for name in ("document", "query"))
    assert_close(embeddings(llm), documents)
    assert_close(embeddings(llm, [{"prompt": text, "cache_salt": "s"} for text in TEXTS]), documents)
    assert_close(embeddings(llm, prompt_name="query"), queries)
    assert_close(embeddings(llm, prompt_name="none"), means(folder))
    results = llm.score(TEXTS[0], TEXTS, pooling_params=PoolingParams(prompt_name="query"))
    assert_close([one.outputs.score for one in results], unit(documents) @ unit(queries[0]))
    with pytest.raises(RequestError, match="prompt_name must be one of 'query', 'document', 'none'"):
        embeddings(llm, prompt_name="passage")


def test_a_request_names_a_prompt_over_http(bert, tmp_path):
    folder = write_modules(copy_checkpoint(bert, tmp_path), TRANSFORMER, MEAN, prompts=PROMPTS)
    with Server(folder, "--dtype", "float32") as server:
        for prefix, fields in [
            ("Ask: ", {"prompt_name": "query"}),
            ("Text: ", {"input_type": "passage"}),
            ("", {"input_type": "clustering"}),
        ]:
            (one,) = server.post("/v1/embeddings", input="a", **fields)["data"]
            assert_close([one["embedding"]], means(folder, [prefix + "a"]))


def test_pooling_can_leave_the_prompt_out(folder):
    pooling = "Pooling", {"pooling_mode": ["weightedmean", "cls", "mean", "max"], "include_prompt": False}
    llm = load(write_modules(folder, TRANSFORMER, pooling, prompts=PROMPTS, default_prompt_name="query"))
    first = 5  # the bytes of "Ask: ", or else [CLS] and its characters
    states = [rows[first:] for rows in their_outputs(folder, ["Ask: " + text for text in TEXTS])]
    expected = [[np.average(h, 0, np.arange(len(h)) + first + 1), h[0], h.mean(0), h.max(0)] for h in states]
    assert_close(embeddings(llm), np.reshape(expected, (2, -1)))
    assert_close(embeddings(llm, prompt_name="none").reshape(2, 4, -1)[:, 2], means(folder))


def test_texts_are_put_in_lower_case(folder):
    llm = load(write_modules(folder, ("Transformer", {"do_lower_case": True}), MEAN))
    assert_close(embeddings(llm), means(folder, [text.lower() for text in TEXTS]))


@pytest.mark.parametrize(
    ("settings", "of_tokenizer"),
    [({"max_seq_length": 8}, 100), ({}, 8), ({"max_seq_length": 9, "tokenizer_args": {"model_max_length": 8}}, 1e30)],
)
def test_the_length_is_that_of_the_files(folder, settings, of_tokenizer):
    edit_json(folder / "tokenizer_config.json", model_max_length=of_tokenizer)
    llm = load(write_modules(folder, ("Transformer", settings), MEAN))
    with pytest.raises(RequestError, match=r"^Prompt 1: .*context length is 8 tokens"):
        embeddings(llm, TEXTS[::-1])
    assert_close(embeddings(llm, truncate_prompt_tokens=-1), means(folder, max_length=8))
    assert_close(embeddings(load(folder, max_model_len=20)), means(folder))


def test_the_layers_after_the_pooling_run_in_order(folder):
    width = means(folder).shape[1]
    first, tanh = dense(width, 40)
    second, plain = dense(40, 40, bias=False, activation_function=IDENTITY, use_residual=True)
    weight, bias = torch.rand(2, 40)
    norm = "LayerNorm", {"dimension": 40}, {"norm.weight": weight.clone(), "norm.bias": bias.clone()}
    write_modules(folder, TRANSFORMER, MEAN, NORMALIZE, first, ("Dropout", {}), second, norm, NORMALIZE)
    inner = tanh(torch.tensor(unit(means(folder)))).tanh()
    expected = torch.nn.functional.layer_norm(plain(inner) + inner, [40], weight, bias).numpy()
    llm = load(folder)
    assert_close(embeddings(llm), unit(expected))
    assert_close(embeddings(llm, normalize=False), expected)
    assert_close(embeddings(llm, dimensions=7), unit(expected[:, :7]))
    with pytest.raises(RequestError, match="1 to 40"):
        embeddings(llm, dimensions=41)
    assert_close(embeddings(load(transformers.AutoModel.from_pretrained(folder))), unit(expected))


@pytest.mark.parametrize("similarity", ["dot", "euclidean", "manhattan"])
def test_a_model_has_its_own_width_and_similarity(bert, tmp_path, similarity):
    folder = copy_checkpoint(bert, tmp_path)
    llm = load(write_modules(folder, TRANSFORMER, MEAN, NORMALIZE, truncate_dim=9, similarity_fn_name=similarity))
    a, b = unit(means(folder))[:, :9]
    assert_close(embeddings(llm), [a, b])
    expected = {"dot": a @ b, "euclidean": -np.linalg.norm(a - b), "manhattan": -abs(a - b).sum()}
    assert_close(llm.score(*TEXTS)[0].outputs.score, expected[similarity])


@pytest.mark.parametrize("place", ["files", "section", "field"])
def test_a_cross_encoder_has_its_own_activation(tmp_path, place):
    write_encoder(tmp_path, "bert", "SequenceClassification", num_labels=1)
    if place == "files":
        write_modules(tmp_path, TRANSFORMER, model_type="CrossEncoder", activation_fn=IDENTITY)
    elif place == "section":
        edit_json(tmp_path / "config.json", sentence_transformers={"activation_fn": IDENTITY})
    else:
        edit_json(tmp_path / "config.json", sbert_ce_default_activation_function=IDENTITY)
    llm, ((logit,),) = load(tmp_path), their_outputs(tmp_path, [tuple(TEXTS)], "SequenceClassification")
    assert_close(llm.score(*TEXTS)[0].outputs.score, logit)
    (asked,) = llm.score(*TEXTS, pooling_params=PoolingParams(use_activation=True))
    assert_close(asked.outputs.score, 1 / (1 + np.exp(-logit)))


def test_a_cross_encoder_s_head_may_be_made_of_modules(bert, tmp_path):
    head, linear = dense(96, 1, activation_function=IDENTITY, module_output_name="scores")
    folder = write_modules(copy_checkpoint(bert, tmp_path), TRANSFORMER, MEAN, head, model_type="CrossEncoder")
    expected = linear(torch.tensor(means(folder, [tuple(TEXTS)]))).sigmoid().item()
    assert_close(load(folder).score(*TEXTS)[0].outputs.score, expected)


def test_a_language_model_scores_by_its_saved_template_and_tokens(language_model):
    edit_json(language_model / "tokenizer_config.json", chat_template=TEMPLATE)
    settings = {
        "modality_config": {"message": {"method": "forward", "format": "flat"}},
        "processing_kwargs": {"chat_template": {"ending": "So"}},
    }
    logits = "LogitScore", {"true_token_id": 49, "false_token_id": 48}
    model = {"prompts": PROMPTS, "default_prompt_name": "query", "activation_fn": IDENTITY}
    llm = load(write_modules(language_model, ("Transformer", settings), logits, model_type="CrossEncoder", **model))
    (result,) = llm.score("q", "d")
    text = "<|im_start|>system:Ask: <|im_end|><|im_start|>query:q<|im_end|><|im_start|>document:d<|im_end|>So?"
    assert text_of(llm, result) == text
    (rows,) = their_outputs(language_model, [text], "CausalLM")
    assert_close(result.outputs.score, rows[-1, 49] - rows[-1, 48])


def test_an_embedder_may_put_texts_through_its_template(language_model):
    edit_json(language_model / "tokenizer_config.json", chat_template=TEMPLATE.replace("content", "content[0].text"))
    settings = {"modality_config": {"message": {"method": "forward", "format": "structured"}}}
    llm = load(write_modules(language_model, ("Transformer", settings), MEAN))
    assert text_of(llm, llm.embed("a")[0]) == "<|im_start|>user:a<|im_end|>?"


ORIGINAL = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


def test_an_original_reranker_has_its_model_card_s_format(language_model):
    llm = load(language_model, hf_overrides=ORIGINAL)
    (result,) = llm.score("q", "d")
    text = text_of(llm, result)
    assert text.startswith("<|im_start|>system\nJudge whether")
    assert text.endswith("<Query>: q\n<Document>: d<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
    assert llm.score(text[:40], text[40:])[0].outputs == result.outputs
    raw = llm.score("q", "d", pooling_params=PoolingParams(use_activation=False))[0].outputs.score
    assert 1 / (1 + np.exp(-raw)) == pytest.approx(result.outputs.score)


def test_a_reranker_s_pair_is_rendered_by_the_given_template(language_model):
    llm = load(language_model, hf_overrides=ORIGINAL, chat_template=TEMPLATE.replace("ending", "instruction"))
    (result,) = llm.score("q", "d<|im_end|>", instruction="Is")
    opening = "<|im_start|>system:Is<|im_end|><|im_start|>query:q<|im_end|><|im_start|>document:"
    assert text_of(llm, result) == opening + "d<|im_end|><|im_end|>Is?"
    assert result.prompt_token_ids.count(llm.get_tokenizer().convert_tokens_to_ids("<|im_end|>")) == 3
    (cut,) = llm.score("q", "d" * 99, instruction="Is", truncate_prompt_tokens=36)
    assert text_of(llm, cut) == opening + "dd<|im_end|>Is?"
    with pytest.raises(RequestError, match="leaves out a message with the role 'document'"):
        load(language_model, hf_overrides=ORIGINAL, chat_template="{{ messages[0].content }}").score("q", "d")


@pytest.mark.parametrize(
    ("modules", "settings", "message"),
    [
        ([TRANSFORMER, ("WeightedLayerPooling", {})], {}, "WeightedLayerPooling"),
        ([TRANSFORMER, dense(96, 8)[0]], {}, "Dense module before any Pooling"),
        ([TRANSFORMER, MEAN, dense(95, 8)[0]], {}, "vectors of 95 values, but would get 96"),
        ([TRANSFORMER, MEAN, dense(96, 8)[0][:2]], {}, "model.safetensors is missing"),
        ([TRANSFORMER, MEAN, (*dense(96, 8)[0][:2], dense(96, 9)[0][2])], {}, "calls for floats of the shapes"),
        ([TRANSFORMER, MEAN, dense(96, 8, activation_function="ours.Tanh")[0]], {}, "activation_function"),
        ([TRANSFORMER, MEAN, dense(96, 8, module_input_name="token_embeddings")[0]], {}, "module_input_name"),
        ([("Transformer", {"query_length": 8}), MEAN], {}, "query_length"),
        ([("Transformer", {"tokenizer_args": {"add_eos_token": True}}), MEAN], {}, "add_eos_token"),
        ([("Transformer", {"max_seq_length": "long"}), MEAN], {}, "max_seq_length"),
        ([TRANSFORMER, MEAN], {"default_prompt_name": "query"}, "default_prompt_name"),
        ([TRANSFORMER, MEAN], {"model_type": "SparseEncoder"}, "SparseEncoder"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(bert, tmp_path, modules, settings, message):
    with pytest.raises(ModelError, match=message):
        load(write_modules(copy_checkpoint(bert, tmp_path), *modules, **settings))


def test_the_digest_is_empty_unless_a_setting_changes_results(tmp_path):
    def digest(*modules, **settings):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        write_modules(folder, TRANSFORMER, MEAN, *modules, **settings)
        return read_sentence_files(ModelFiles(str(folder)).find).digest

    assert digest(NORMALIZE, a_trainer_s_own=1) == ""
    assert digest(dense(4, 4)[0]) == digest(dense(4, 4)[0])
    changed = {digest(dense(4, 4)[0]), digest(dense(4, 4, use_residual=True)[0]), digest(prompts=PROMPTS), ""}
    assert len(changed) == 4
