"""Tokenizers, chat templates and incremental detokenising."""

import json

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import templates
from support.checkpoints import IM_START, PYTHIA, SMOL, edit_json

from headrace import LLM, RequestError
from headrace.models.registry import BARE_VOCABULARIES
from headrace.text.detokenizer import Detokenizer
from headrace.text.tokenizer import Tokenizer
from headrace.text.tokenizer_files import load_tokenizer
from headrace.weights.files import ModelFiles

HI = [{"role": "user", "content": "Hi"}]
MIXED = "A 世🦊 삼겹살, naïve  \t x\n\n   <|endoftext|> 1234"
TOOLS = [{"type": "function", "function": {"name": "f", "description": "天气 <x>", "parameters": {"type": "object"}}}]


def tool_history(arguments, empty):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [*HI, {"role": "assistant", "content": empty, "tool_calls": [call]}, {"role": "tool", "content": "sunny"}]


def pieces_of(tokens, *arguments, **options):
    detokenizer, pieces = Detokenizer(*arguments, **options), []
    for token in tokens:
        if not detokenizer.stopped_by:
            pieces.append(detokenizer.push(token))
    return [*pieces, detokenizer.flush()]


@pytest.mark.parametrize("name", [SMOL, PYTHIA])
def test_real_tokenizers_agree_with_transformers(real, name):
    ours = load_tokenizer(ModelFiles(str(real(name))).find, BARE_VOCABULARIES)
    unnamed = {"pad_token": None} if name == PYTHIA else {}  # its files have none, where transformers has a default
    theirs = transformers.AutoTokenizer.from_pretrained(real(name), **unnamed)
    tokens = ours.encode(MIXED)
    assert tokens == theirs.encode(MIXED) == ours(MIXED).input_ids
    assert (len(ours), ours.get_vocab()) == (len(theirs), theirs.get_vocab())
    assert ours.convert_ids_to_tokens(tokens) == theirs.convert_ids_to_tokens(tokens)
    for member in ("bos_token_id", "eos_token_id", "pad_token_id", "special_tokens_map", "vocab_size"):
        assert getattr(ours, member) == getattr(theirs, member)
    assert set(ours.all_special_ids) == set(theirs.all_special_ids)
    texts = [tokens, [ours.eos_token_id, *tokens[:3]]]
    assert ours.batch_decode(texts, skip_special_tokens=True) == theirs.batch_decode(texts, skip_special_tokens=True)
    for count in range(len(tokens) + 1):
        pieces = pieces_of(map(ours.token_bytes, tokens[:count]))
        assert "".join(pieces) == theirs.decode(tokens[:count]) == ours.decode(tokens[:count])
        assert "\ufffd" not in "".join(pieces[:-1])


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    vocab = {"<unk>": 0, "▁a": 1, "b": 2, "<0xE4>": 3, "<0xB8>": 4, "<0x96>": 5, "▁": 6}
    backend, decoders = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [])), tokenizers.decoders
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    assert "".join(pieces_of(map(Tokenizer(backend, {}, {}).token_bytes, [1, 2, 6, 3, 4, 5, 1]))) == " ab 世 a"


def test_the_start_of_a_stop_string_is_withheld():
    tokens = [piece.encode() for piece in ["5", ",", " 6", ",", " 7", ",", " 8", ",", " 9"]]
    assert pieces_of(tokens, [", 7, 8"]) == ["5", "", ", 6", "", "", "", "", ""]


@given(st.lists(st.text("ab世", max_size=3)), st.lists(st.text("ab世", min_size=1, max_size=4), max_size=3))
def test_no_stop_string_leaks_and_nothing_else_is_lost(texts, stops):
    whole = "".join(texts)
    result = "".join(pieces_of([bytes([byte]) for byte in whole.encode()], stops))
    ends = [end for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops))]
    expected = min((whole[: ends[0]].removesuffix(stop) for stop in stops), key=len) if ends else whole
    assert result == expected


@pytest.mark.parametrize(
    "name", ["qwen2.5-instruct", "qwen3", "qwen3-earlier", "qwen3-instruct-2507", "qwen3.5-think", "qwen3.5-nothink"]
)
def test_published_templates_render_as_in_transformers(published, tiny, qwen, name):
    template = (published / "templates" / f"{name}.jinja").read_text()
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tiny("qwen2"))
    unfinished = [*HI, {"role": "assistant", "content": "Well, "}]
    for our_messages, their_messages, options in (
        (tool_history('{"city":"北京"}', None), tool_history({"city": "北京"}, ""), {"tools": TOOLS}),
        (HI, HI, {"add_generation_prompt": True, "enable_thinking": False}),
        (unfinished, unfinished, {"continue_final_message": True}),
    ):
        options |= {"chat_template": template, "tokenize": False}
        expected = theirs.apply_chat_template(their_messages, **options)
        assert qwen.get_tokenizer().apply_chat_template(our_messages, **options) == expected


def test_templates_get_transformers_helpers(qwen):
    template = (
        "{% for m in messages %}\n  {% generation %}{{ m.tool_calls[0].function.arguments | tojson if m.tool_calls }}"
        "{% endgeneration %}{% if loop.index == 3 %}{% break %}{% endif %}{{ m.content }}{% endfor %}"
        "{{ eos_token }}{{ strftime_now('%%') }}{{ mood }}"
    )
    history = tool_history('{"z":"<北>","a":1}', None)
    (result,) = qwen.chat(history, chat_template=template, chat_template_kwargs={"mood": "!"})
    assert result.prompt == 'Hi{"z": "<北>", "a": 1}<|endoftext|>%!'


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool", "developer"])
def test_text_parts_read_like_strings(qwen, role):
    parts, plain = ([{"role": role, "content": content}] for content in ([{"type": "text", "text": "Hi"}], "Hi"))
    assert qwen.chat(parts)[0].prompt == qwen.chat(plain)[0].prompt
    assert f"{role.replace('developer', 'system')}\nHi<" in qwen.chat(parts)[0].prompt


def test_leading_system_turns_merge_and_a_cut_call_still_renders(qwen):
    opening = [{"role": "system", "content": "a"}, {"role": "developer", "content": "b"}]
    (result,) = qwen.chat([*opening, *tool_history('{"a": ', None)], chat_template=templates.JSON_CALLS)
    assert result.prompt.startswith("<|im_start|>system\na\n\nb<|im_end|>")
    assert 'f{"unparsed": ' in result.prompt


def test_an_unfinished_reply_is_continued(qwen):
    (result,) = qwen.chat([*HI, {"role": "assistant", "content": "Hi "}], continue_final_message=True)
    assert result.prompt.endswith("<|im_start|>assistant\nHi ")


def test_bos_is_added_once_and_saved_truncation_is_ignored(qwen_copy):
    backend = tokenizers.Tokenizer.from_file(str(qwen_copy / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", IM_START)]
    )
    backend.enable_truncation(2)
    backend.save(str(qwen_copy / "tokenizer.json"))
    llm = LLM(qwen_copy)
    assert llm.generate("abc")[0].prompt_token_ids == [IM_START, 97, 98, 99]
    assert llm.chat(HI)[0].prompt_token_ids[:2] == [IM_START, ord("u")]


def test_qwen_s_vocab_and_merges_stand_in_for_tokenizer_json(qwen, qwen_copy):
    saved = json.loads((qwen_copy / "tokenizer.json").read_text())
    (qwen_copy / "tokenizer.json").unlink()
    (qwen_copy / "vocab.json").write_text(json.dumps(saved["model"]["vocab"]))
    (qwen_copy / "merges.txt").write_text("#version: 0.2\n")
    added = {token["id"]: token for token in saved["added_tokens"]}
    edit_json(qwen_copy / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer", added_tokens_decoder=added)
    assert LLM(qwen_copy).get_tokenizer().encode(MIXED + "<think>") == qwen.get_tokenizer().encode(MIXED + "<think>")
    edit_json(qwen_copy / "tokenizer_config.json", add_eos_token=True)
    assert LLM(qwen_copy).get_tokenizer().encode("hi") == [104, 105, 256]


def test_a_chat_prompt_comes_as_a_dict_but_never_as_tensors(qwen):
    apply, messages = qwen.get_tokenizer().apply_chat_template, [{"role": "user", "content": "Hi"}]
    assert apply(messages, return_dict=True) == {"input_ids": apply(messages)}
    with pytest.raises(RequestError, match="return_tensors"):
        apply(messages, return_tensors="pt")


def test_a_template_may_be_given_as_a_file(qwen, tmp_path):
    (path := tmp_path / "x.jinja").write_text("Q: {{ messages[0].content }}")
    assert [qwen.chat(HI, chat_template=given)[0].prompt for given in (path, str(path))] == ["Q: Hi"] * 2
    with pytest.raises(RequestError, match="neither a file nor a Jinja template"):
        qwen.chat(HI, chat_template="absent.jinja")


def test_a_chat_prompt_is_cut_on_request(qwen):
    apply = qwen.get_tokenizer().apply_chat_template
    assert apply(HI, truncation=True, max_length=5) == apply(HI, max_length=3)[:5]
    for name, keywords in (("max_length", {"truncation": True}), ("padding", {"padding": "max_length"})):
        with pytest.raises(RequestError, match=name):
            apply(HI, **keywords)


def test_documents_are_shown_or_refused(qwen):
    variables = {"documents": [{"text": "Paris"}]}
    assert qwen.chat(HI, chat_template="{{ documents[0].text }}", chat_template_kwargs=variables)[0].prompt == "Paris"
    with pytest.raises(RequestError, match="no place for documents"):
        qwen.chat(HI, chat_template_kwargs=variables)
