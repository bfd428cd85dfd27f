"""Each kind of tokenizer in a GGUF file's metadata."""

import io
import json

import pytest
import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from support.checkpoints import IM_START, SMOL
from support.gguf_files import write_gguf
from support.scoring import PROSE

from headrace import LLM
from headrace.text.constraint import GrammarCompiler
from headrace.text.gguf_tokenizer import gguf_end_ids, load_gguf_tokenizer
from headrace.text.split_patterns import SPLITS
from headrace.text.tokenizer import BYTE_OF

BYTES = sorted(BYTE_OF, key=BYTE_OF.get)


def load(others=None, **settings):
    return load_gguf_tokenizer(
        {f"tokenizer.ggml.{key}": value for key, value in settings.items()} | (others or {}), "m"
    )


def pieces(tokenizer, text):
    return tokenizer.convert_ids_to_tokens(tokenizer.encode(text))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tekken", "Camel|Case|'s| |1|2|3|4| ქა|.\n/|中文"),
        ("gpt-4o", "Camel|Case's| |123|4| ქა|.\n/|中文"),
        ("dbrx", "CamelCase|'s| |123|4| ქა|.\n|/中文"),
        ("refact", "CamelCase|'s| |1|2|3|4| ქა|.|\n|/|中文"),
        ("deepseek-coder", "CamelCase|'|s| |1|2|3|4| |ქა|.|\n|/|中文"),
        ("deepseek-llm", "CamelCase|'|s| |1234| |ქა|.|\n|/|中文"),
    ],
)
def test_each_pre_tokenizer_s_words(name, words):
    backend = load(model="gpt2", pre=name, tokens=BYTES).backend_tokenizer
    found = backend.pre_tokenizer.pre_tokenize_str(words.replace("|", ""))
    assert "|".join(backend.decoder.decode([word]) for word, _ in found) == words


def test_no_pre_tokenizer_loses_text():
    for name in SPLITS:
        tokenizer = load(model="gpt2", pre=name, tokens=BYTES)
        assert bytes(tokenizer.encode(text := "It's  1234\r\n\t中文。É🙂 ")).decode() == text


def test_an_added_letter_is_not_read_as_a_byte():
    tokens = [token for token in BYTES if token != "ü"] + ["ü"]
    tokenizer = load(model="gpt2", pre="deepseek-coder", tokens=tokens, token_type=[1] * 255 + [4])
    assert 255 in tokenizer.encode("für é")
    assert tokenizer.decode(tokenizer.encode("für é")) == "für é"


def test_an_unknown_vocabulary_without_a_pre_tokenizer_gets_a_warning(caplog):
    assert load(model="gpt2", tokens=BYTES).encode("a") == [97]
    assert "--tokenizer" in caplog.text


def test_a_known_vocabulary_needs_no_pre_tokenizer(real, caplog):
    path = real(SMOL) / "tokenizer.json"
    model, text = json.loads(path.read_text())["model"], PROSE + " x += f('it's', 12345)  # ..."
    ours = load(model="gpt2", tokens=sorted(model["vocab"], key=model["vocab"].get), merges=model["merges"])
    assert ours.encode(text) == tokenizers.Tokenizer.from_file(str(path)).encode(text).ids
    assert "--tokenizer" not in caplog.text


def test_word_pieces_and_their_pairs():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "▁wheel", "s", "▁e", "▁,", "▁É"]
    settings = {"model": "bert", "tokens": tokens, "token_type": [3] * 4 + [1] * 5}
    settings |= {"unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3}
    assert pieces(load(**settings), "Wheels,É s") == ["[CLS]", "wheel", "##s", ",", "e", "[UNK]", "[SEP]"]
    assert load(**settings, **{"normalizer.lowercase": False}).encode("Wheel É") == [2, 1, 8, 3]
    pair = load(**settings).backend_tokenizer.encode("e", "wheel")
    assert (pair.ids, pair.type_ids) == ([2, 6, 3, 4, 3], [0, 0, 0, 1, 1])


def test_unigram_splits_as_its_own_library():
    settings = {"vocab_size": 120, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    sentences, saved = iter(PROSE.split(". ")), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=saved, **settings)
    proto = ModelProto.FromString(saved.getvalue())
    theirs = sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue())
    ours = load(
        model="t5",
        tokens=[piece.piece for piece in proto.pieces],
        scores=[piece.score for piece in proto.pieces],
        token_type=[piece.type for piece in proto.pieces],
        precompiled_charsmap=list(proto.normalizer_spec.precompiled_charsmap),
        unknown_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        **dict.fromkeys(("add_bos_token", "add_space_prefix", "remove_extra_whitespaces"), True),
    )
    for text in (PROSE, "  the  wheel\n\tturns ", "水车 ﬁrst 🙂", ""):
        assert ours.encode(text) == [1, *theirs.encode(text), 2]
    pair = ours.backend_tokenizer.encode("a", "a")
    assert (pair.ids, any(pair.type_ids)) == ([1, *theirs.encode("a"), 2, 2, *theirs.encode("a"), 2], False)


def test_merges_of_characters_fall_back_to_bytes():
    tokens = ["<pad>", "<bos>", "a", "▁", "▁a", "\n", "\n\n", "<0xC3>", "<0xA9>"]
    tokenizer = load(model="gemma4", tokens=tokens, merges=["▁ a", "\n \n"], bos_token_id=1, add_bos_token=False)
    assert tokenizer.encode("a a\n\né") == [1, 2, 4, 6, 7, 8]
    assert b"".join(map(tokenizer.token_bytes, [2, 4, 6, 7, 8])).decode() == "a a\n\né"


def test_text_that_a_grammar_forces_has_its_usual_tokens_without_a_leading_space():
    tokens = ["<unk>", "<s>", "</s>", "<tool_call>", "<0x02>", "▁", "a", "b", "ab"]
    tokenizer = load(model="llama", tokens=tokens, token_type=[2, 3, 3, 3, 6, 1, 1, 1, 1])
    assert GrammarCompiler(tokenizer, len(tokens), [2]).vocabulary("ab<tool_call>ab a") == [8, 3, 8, 5, 6]


def test_phi_3_s_markers_swallow_the_blanks_after_them():
    settings = {"model": "llama", "tokens": ["<unk>", "<s>", "</s>", "<|user|>", "▁", "a", "\n"]}
    settings["token_type"] = [2, 3, 3, 3, 1, 1, 1]
    assert load({"general.name": "Phi3"}, **settings).encode("<|user|>\na") == [1, 3, 4, 5]
    assert load(**settings).encode("<|user|>\na") == [1, 3, 4, 6, 5]


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|end|>", "<|endoftext|>"], ["<|user|>"]),
        (["<|return|>", "<|call|>"], ["<|end|>", "<|start|>"]),
        (["<eos>", "<end_of_turn>"], ["<start_of_turn>"]),
        (["<turn|>", "<|tool_response>"], ["<tool_call|>", "</s>"]),
    ],
)
def test_each_family_s_end_tokens(ends, others):
    tokenizer = load(model="gpt2", pre="gpt-2", tokens=[*ends, *others, *BYTES])
    assert sorted(gguf_end_ids({}, tokenizer)) == [0, 1]
    assert tokenizer.encode("".join(ends)) == [0, 1]


@pytest.mark.parametrize(
    ("adds_bos", "template", "expected"),
    [
        (True, "", [IM_START]),
        (True, "{{ bos_token }}", [IM_START]),
        (True, "a{{ bos_token }}", [97, IM_START]),
        (False, "", []),
    ],
)
def test_a_chat_begins_with_one_bos(tiny, tmp_path, adds_bos, template, expected):
    metadata = {"tokenizer.ggml.add_bos_token": adds_bos, "tokenizer.ggml.bos_token_id": IM_START}
    metadata["tokenizer.chat_template"] = template + "{{ messages[0].content }}"
    llm, messages = LLM(write_gguf(tiny("qwen2"), tmp_path, metadata=metadata)[0]), [{"role": "user", "content": "x"}]
    assert llm.chat(messages)[0].prompt_token_ids == [*expected, ord("x")]
    assert llm.get_tokenizer().apply_chat_template(messages) == [*expected, ord("x")]
