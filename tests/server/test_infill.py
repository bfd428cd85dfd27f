"""Code completion: /infill, `suffix`, and llama.cpp's fields for constraints."""

import json

import pytest
from support import checkpoints, templates
from support.gguf_files import write_gguf
from support.servers import HI, Server, force

from headrace import LLM, RequestError, SamplingParams

TEXT = "/v1/completions"
GAP = {"input_prefix": "def f(", "input_suffix": "\n"}
# As editors send it.
EDITOR = {
    "id_slot": 0,
    "model": "",
    "input_extra": [{"text": "x = 1\n", "time": [1, 2], "filename": "a.py"}],
    "prompt": "x",
    "stop": [],
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    **GAP,
}


@pytest.fixture(scope="module")
def coder(tiny, tmp_path_factory):
    model = checkpoints.copy_with_infill_tokens(tiny("qwen2"), tmp_path_factory.mktemp("coder"))
    with Server(model, "--max-model-len", 400, "--num-threads", 1, "--chat-template", templates.TAG_CALLS) as server:
        yield server


def ids(server, text):
    return server.post("/tokenize", prompt=text)["tokens"]


def events(server, **body):
    lines = server.http.post("/infill", json=body | {"stream": True}).text.split("\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]


def test_a_suffix_makes_a_gap_whose_text_stays_text(coder):
    prefix, suffix, middle = ids(coder, "<|fim_prefix|><|fim_suffix|><|fim_middle|>")
    after = "<|fim_middle|><|endoftext|>"
    for prompt, before in (("", b""), ("a<|fim_suffix|>", b"a<|fim_suffix|>"), ([97, 98], b"ab")):
        choice = coder.post(TEXT, prompt=prompt, suffix=after, max_tokens=1, return_token_ids=True)["choices"][0]
        assert choice["prompt_token_ids"] == [prefix, *before, suffix, *after.encode(), middle]
    assert coder.post(TEXT, prompt="a", suffix="", max_tokens=1)["usage"]["prompt_tokens"] == 1


def test_the_middle_ends_where_another_file_would_begin(coder):
    bias = {"logit_bias": {ids(coder, "<|file_sep|>")[0]: 100}}
    choice = coder.post(TEXT, prompt="a", suffix="b", **bias)["choices"][0]
    result = coder.post("/infill", **GAP, **bias)
    assert (choice["text"], choice["finish_reason"], result["content"], result["stop_type"]) == ("", "stop", "", "eos")


def test_an_editor_s_request(coder):
    warming = {"input_prefix": "", "prompt": "", "n_predict": 0, "t_max_predict_ms": 1, "response_fields": [""]}
    assert coder.post("/infill", **EDITOR | warming) == {}
    result = coder.post("/infill", **EDITOR, n_predict=5, return_tokens=True, **force("abcdefg"))
    assert result["prompt"] == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nx = 1\n<|file_sep|>filename\n"
        "<|fim_prefix|>def f(x<|fim_suffix|>\n<|fim_middle|>"
    )
    assert (result["content"], result["tokens"], result["stop_type"]) == ("abcde", list(b"abcde"), "limit")
    assert (result["tokens_cached"], result["generation_settings"]["n_ctx"], result["truncated"]) == (32, 400, False)
    assert result["timings"]["prompt_n"] + 32 == result["tokens_evaluated"] == len(ids(coder, result["prompt"]))
    fields = ["content", "timings/predicted_n", "absent/field"]
    selected = coder.post("/infill", **EDITOR, response_fields=fields, **force("ab"))
    assert selected == {"content": "ab", "timings/predicted_n": 2}
    assert [one["index"] for one in coder.post("/infill", **EDITOR, n_cmpl=2, n_predict=1)] == [0, 1]


@pytest.mark.parametrize(
    ("fields", "content", "stop_type", "word"),
    [
        ({}, "a\n  b\n c\nd", "eos", ""),
        ({"stop": [" c"]}, "a\n  b\n", "word", " c"),
        ({"n_indent": 2}, "a\n  b\n ", "limit", ""),
        ({"t_max_predict_ms": 1e-9}, "a", "limit", ""),
    ],
)
def test_where_it_ends_streamed_or_not(coder, fields, content, stop_type, word):
    body = GAP | fields | force("a\n  b\n c\nd")
    whole, (*parts, last) = coder.post("/infill", **body), events(coder, **body)
    assert whole["content"] == "".join(part["content"] for part in [*parts, last]) == content
    assert {(one["stop"], one["stop_type"], one["stopping_word"]) for one in (whole, last)} == {(True, stop_type, word)}
    assert not any(part["stop"] for part in parts)


def test_what_is_far_from_the_gap_is_cut_first(coder):
    files = [{"text": "1" * 200}, {"text": "2" * 200}]
    result = coder.post("/infill", **GAP, input_extra=files, n_predict=1)
    assert ("1" in result["prompt"], "2" * 200 in result["prompt"], result["truncated"]) == (False, True, True)
    result = coder.post("/infill", input_prefix="a" * 999 + "B", input_suffix="C" + "d" * 999, n_predict=1)
    assert ("aB<|fim_suffix|>Cd" in result["prompt"], result["tokens_evaluated"]) == (True, 300)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", GAP | {"lora": [{"id": 0}]}, "lora"),
        ("/infill", GAP | {"grammar": 'root ::= "a"', "json_schema": {}}, "more than one"),
        (TEXT, {"prompt": "a", "suffix": "b", "echo": True}, "echo"),
        (TEXT, {"prompt": "a", "suffix": "b", "truncate_prompt_tokens": 9}, "truncation"),
        (TEXT, {"prompt": "a", "suffix": "b" * 400}, "maximum context length"),
    ],
)
def test_refusals(coder, path, body, message):
    response = coder.http.post(path, json=body)
    assert (response.status_code, message in response.json()["error"]["message"]) == (400, True)


def test_python_takes_the_tokens_that_a_gguf_file_names(tiny, qwen, tmp_path):
    prompt, params = {"prompt": "a", "suffix": "b"}, SamplingParams(max_tokens=1)
    with pytest.raises(RequestError, match=r"no fill-in-the-middle tokens.*code model"):
        qwen.generate(prompt, params, use_tqdm=False)
    named = {f"tokenizer.ggml.fim_{part}_token_id": 259 + at for at, part in enumerate(("pre", "suf", "mid"))}
    with LLM(write_gguf(tiny("qwen2"), tmp_path, metadata=named)[0], kv_cache_tokens=256) as llm:
        assert llm.generate(prompt, params, use_tqdm=False)[0].prompt_token_ids == [259, 97, 260, 98, 261]


@pytest.mark.parametrize(
    ("path", "body", "text_of"),
    [
        ("/infill", GAP, lambda reply: reply["content"]),
        (TEXT, {"prompt": "a"}, lambda reply: reply["choices"][0]["text"]),
        ("/v1/chat/completions", {"messages": HI}, lambda reply: reply["choices"][0]["message"]["content"]),
        ("/v1/responses", {"input": "a"}, lambda reply: reply["output"][0]["content"][0]["text"]),
        ("/v1/messages", {"messages": HI}, lambda reply: reply["content"][0]["text"]),
    ],
)
def test_llama_cpp_s_constraints_on_every_route(coder, path, body, text_of):
    body = body | {"max_tokens": 60, "chat_template_kwargs": {"enable_thinking": False}}
    assert text_of(coder.post(path, **body, grammar='root ::= "yes"')) == "yes"
    assert text_of(coder.post(path, **body, grammar="", json_schema={"const": 7})) == "7"
    if "completions" in path:
        assert text_of(coder.post(path, **body, response_format={"type": "json_object", "schema": {"const": 7}})) == "7"
