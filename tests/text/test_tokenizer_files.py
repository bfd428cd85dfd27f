"""Checkpoints' tokenizers in each form that they are published in, against transformers."""

import base64
import json

import pytest
import sentencepiece
import tokenizers
import transformers
from support.checkpoints import END_OF_TEXT, IM_START, edit_json
from support.scoring import PROSE

from headrace import LLM, ModelError, OptionError
from headrace.models.registry import BARE_VOCABULARIES
from headrace.text.split_patterns import TEKKEN_SPLIT
from headrace.text.tokenizer_files import load_tokenizer
from headrace.weights.files import ModelFiles

HI = [{"role": "user", "content": "Hi"}]
TEXTS = (PROSE[:300], "The  Wheel\n\tturns ", " 水车 é ﬁ 🙂 1759", "a</s>the <s> [SEP] wheel<|end|>\nthe")


def load(folder):
    return load_tokenizer(ModelFiles(str(folder)).find, BARE_VOCABULARIES)


def check_against_transformers(folder, tokenizer_class):
    ours, theirs = load(folder), getattr(transformers, tokenizer_class).from_pretrained(folder)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text), text
    pair, expected = ours.backend_tokenizer.encode(*TEXTS[:2]), theirs(*TEXTS[:2], return_token_type_ids=True)
    assert (pair.ids, pair.type_ids) == (expected.input_ids, expected.token_type_ids)
    assert len(ours) == len(theirs)


def train_pieces(path, **settings):
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PROSE.split(". ")), model_writer=file, minloglevel=2, num_threads=1, **settings
        )


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False, "add_eos_token": True}])
def test_tokenizer_model_alone(tmp_path, settings):
    plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    train_pieces(tmp_path / "tokenizer.model", vocab_size=400, model_type="bpe", byte_fallback=True, **plain)
    added = {400: {"content": "<|end|>", "special": True, "rstrip": True, "normalized": False}}
    edit_json(tmp_path / "tokenizer_config.json", add_bos_token=True, added_tokens_decoder=added, **settings)
    check_against_transformers(tmp_path, "LlamaTokenizer")


def test_xlm_roberta_s_pieces_alone(tmp_path):
    train_pieces(tmp_path / "sentencepiece.bpe.model", vocab_size=120, hard_vocab_limit=False)
    check_against_transformers(tmp_path, "XLMRobertaTokenizer")


@pytest.mark.parametrize("has_json", [False, True])
@pytest.mark.parametrize("settings", [{}, {"do_lower_case": False}, {"strip_accents": False}])
def test_vocab_txt_and_the_settings_that_overrule_tokenizer_json(tmp_path, settings, has_json):
    letters = [prefix + letter for letter in "abcdefghijklmnopqrstuvwxyzTWé水" for prefix in ("", "##")]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "wheel", *letters]
    (tmp_path / "vocab.txt").write_text("\n".join(tokens) + "\n")
    if has_json:
        transformers.BertTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    check_against_transformers(tmp_path, "BertTokenizer")


@pytest.mark.parametrize("name", ["RobertaTokenizer", "GPT2Tokenizer"])
def test_vocab_and_merges_alone(tmp_path, name):
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"] if name.startswith("R") else ["<|endoftext|>"]
    trained.train_from_iterator([PROSE], vocab_size=300, special_tokens=special, show_progress=False)
    trained.save_model(str(tmp_path))
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=name, add_prefix_space=True)
    check_against_transformers(tmp_path, name)


def test_tekken_json_alone(tmp_path):
    pieces = [*(bytes([byte]) for byte in range(256)), b"aB", b"Bc", b"12", b"cut"]
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)]
    config = {"pattern": TEKKEN_SPLIT, "default_vocab_size": 289, "default_num_special_tokens": 30, "version": "v3"}
    edit_json(tmp_path / "tekken.json", config=config, vocab=vocab)
    tokenizer = load(tmp_path)
    assert tokenizer.encode("[INST]aBc12") == [1, 3, 30 + ord("a"), 30 + 257, 30 + ord("1"), 30 + ord("2")]
    assert (len(tokenizer), tokenizer.eos_token_id, tokenizer.decode(29)) == (289, 2, "<SPECIAL_29>")
    edit_json(tmp_path / "tekken.json", vocab=[{"rank": 0}])
    with pytest.raises(ModelError, match=r"tekken\.json is damaged.*token_bytes"):
        load(tmp_path)


@pytest.mark.parametrize(("data", "message"), [(b"", "damaged"), (b"\xff" * 9, "damaged"), (None, "Git LFS")])
def test_a_damaged_tokenizer_model_is_refused(tmp_path, data, message):
    (tmp_path / "tokenizer.model").write_bytes(b"version https://git-lfs.github.com/spec/v1" if data is None else data)
    with pytest.raises(ModelError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("is_tekken", "asked", "is_mended"),
    [(True, None, True), (True, False, False), (False, None, False), (False, True, True)],
)
def test_a_tekken_vocabulary_gets_its_own_pattern_back(tmp_path, is_tekken, asked, is_mended):
    vocab = {"a": 0, "B": 1, "aB": 2, "[INST]": 3, "Ġamong" if is_tekken else "x": 5002}
    vocab |= {f"<{number}>": number for number in range(4, 5002)}
    backend, steps = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("a", "B")])), tokenizers.pre_tokenizers
    usual = steps.Split(tokenizers.Regex(r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+"), "isolated")
    backend.pre_tokenizer = steps.Sequence([usual, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    backend.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "tokenizer_config.json", fix_mistral_regex=asked)
    assert load(tmp_path).encode("aB") == ([0, 1] if is_mended else [2])


def test_a_class_of_the_checkpoint_s_own_adds_the_tokens_that_its_config_asks_for(qwen_copy, caplog):
    path = qwen_copy / "tokenizer_config.json"
    edit_json(path, add_eos_token=True, tokenizer_class="Qwen2Tokenizer")
    assert load(qwen_copy).encode("a") == [97]
    assert "sets add_eos_token" in caplog.text
    edit_json(path, auto_map={"AutoTokenizer": ["tokenization_qwen.Qwen2Tokenizer", None]})
    llm = LLM(qwen_copy, runner="pooling")
    (text,), (ids,) = llm.embed("a"), llm.embed([[97, END_OF_TEXT]])
    assert (text.prompt_token_ids, text.outputs.embedding) == ([97, END_OF_TEXT], ids.outputs.embedding)
    llm.get_tokenizer().backend_tokenizer.save(str(qwen_copy / "tokenizer.json"))
    edit_json(path, add_bos_token=True, bos_token="<|im_start|>")
    assert load(qwen_copy).encode("a") == [IM_START, 97, END_OF_TEXT]


def test_the_files_overrule_each_other_as_in_transformers(qwen_copy):
    edit_json(qwen_copy / "special_tokens_map.json", eos_token="<|im_end|>")
    added = {IM_START: {"content": "<|im_start|>", "special": True, "rstrip": True, "normalized": False}}
    for settings in ({}, {"added_tokens_decoder": added, "extra_special_tokens": {"turn_token": "<|im_start|>"}}):
        edit_json(qwen_copy / "tokenizer_config.json", chat_template="{{ turn_token }} a{{ eos_token }}", **settings)
        theirs = transformers.PreTrainedTokenizerFast.from_pretrained(qwen_copy)
        assert load(qwen_copy).apply_chat_template(HI) == theirs.apply_chat_template(HI, return_dict=False)


@pytest.mark.parametrize(
    "saved",
    [
        {"chat_template": "Q:\n{{ messages[0].content }}"},
        {"eos_token": "x", "chat_template": [{"name": "default", "template": "Q:\n{{ messages[0].content }}"}]},
        "Q:\n{{ messages[0].content }}",
    ],
)
def test_a_template_is_taken_out_of_its_json(qwen, tiny, tmp_path, saved):
    (path := tmp_path / "chat_template.json").write_text(json.dumps(saved, indent=2), encoding="utf-8-sig")
    assert LLM(tiny("qwen2"), chat_template=str(path)).chat(HI)[0].prompt == "Q:\nHi"
    assert [qwen.chat(HI, chat_template=given)[0].prompt for given in (path, json.dumps(saved))] == ["Q:\nHi"] * 2


@pytest.mark.parametrize(("text", "message"), [('{"a": 1}', "no default chat_template"), ('{"a', "not valid JSON")])
def test_json_without_a_template_is_refused(tiny, tmp_path, text, message):
    (path := tmp_path / "tokenizer_config.json").write_text(text)
    with pytest.raises(OptionError, match=message):
        LLM(tiny("qwen2"), chat_template=str(path))
