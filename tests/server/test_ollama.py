"""Ollama's API on a server with one model, through its own Python client where that can say what is meant."""

import base64
import json
import math
import time

import numpy as np
import ollama
import pytest
from support import checkpoints, templates
from support.hub import Hub
from support.media_inputs import NUM_ROWS, encoded, png, write_dummy_vlm
from support.servers import HI, Server, force, wait_for

from headrace.core.durations import duration_seconds
from headrace.server import limits
from headrace.server.protocols.ollama.chat import OllamaMessage, messages_of

CHAT, GENERATE = "/api/chat", "/api/generate"
CONTEXT = 600
FLAGS = ("--num-threads", 1, "--kv-cache-tokens", 4096)
USUAL = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
NO_THOUGHTS = {"reasoning_effort": "none"}
SHORT = {"num_predict": 12, "temperature": 0}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    model = checkpoints.copy_with_infill_tokens(tiny("qwen2"), tmp_path_factory.mktemp("coder"))
    flags = ("--max-model-len", CONTEXT, "--chat-template", templates.JSON_CALLS, "--api-key", "k")
    with Server(model, *FLAGS, *flags, key="k") as server:
        yield server


@pytest.fixture(scope="module")
def embedder(tiny):
    flags = ("--runner", "pooling", "--max-model-len", 50, "--pooler-config", '{"normalize": false}')
    with Server(tiny("qwen2"), *FLAGS, *flags, "--root-path", "/api") as server:
        yield server


def lines(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.headers["content-type"] == "application/x-ndjson", response.text
    return list(map(json.loads, response.text.removesuffix("\n").split("\n")))


def rendered(server, path, **body):
    return server.post(path, **body, _debug_render_only=True)["_debug_info"]["rendered_template"]


def refusal(server, path, status=400, method="POST", **body):
    response = server.http.request(method, path, json=body)
    assert (response.status_code, list(response.json())) == (status, ["error"]), response.text
    message = response.json()["error"]
    assert isinstance(message, str)
    return message


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({"temperature": 0}, {"temperature": 0}),
        ({"temperature": 1.5, "seed": 3, "top_k": 9, "top_p": 0.8, "min_p": 0.01}, None),
        ({"temperature": 2, "top_p": 0, "stop": None}, {"temperature": 0}),
        ({"seed": 1, "repeat_penalty": 1.5}, {"seed": 1, "repetition_penalty": 1.5, "repeat_last_n": 64, **USUAL}),
        ({"seed": 1, "frequency_penalty": 2, "repeat_last_n": 0}, {"seed": 1, **USUAL}),
        ({"seed": 1, "mirostat": 2, "tfs_z": 0.5, "typical_p": 1, "num_gpu": 9, "num_ctx": 9999}, {"seed": 1, **USUAL}),
        ({"seed": 1.0, "top_k": 5.0, "num_ctx": 8192.0}, {"seed": 1, "top_k": 5}),
    ],
)
def test_a_chat_is_the_same_job_as_openai_s_whether_or_not_it_streams(served, options, fields):
    wanted = served.post("/v1/chat/completions", messages=HI, max_tokens=90, **NO_THOUGHTS, **(fields or options))
    ask = {"model": "M:latest", "messages": HI, "think": False, "options": options | {"num_predict": 90}}
    whole, (*parts, last) = served.ollama.chat(**ask), served.ollama.chat(**ask, stream=True)
    (choice,), usage = wanted["choices"], wanted["usage"]
    assert whole.message.content == "".join(part.message.content for part in parts) == choice["message"]["content"]
    assert not any(part.done for part in parts)
    for reply in (whole, last):
        assert (reply.model, reply.done, reply.done_reason) == ("M:latest", True, choice["finish_reason"])
        assert (reply.prompt_eval_count, reply.eval_count) == (usage["prompt_tokens"], usage["completion_tokens"])
        assert reply.total_duration > reply.prompt_eval_duration + reply.eval_duration > 1


@pytest.mark.parametrize("window", [1, 3, -1])
def test_the_penalties_cover_only_the_latest_tokens_of_prompt_and_output(served, window):
    """Each letter is preferred to the next, unless it is penalised."""
    bias = {ord(letter): 1000 - 100 * place for place, letter in enumerate("abcdefg")}
    options = {"temperature": 0, "repeat_penalty": 100, "repeat_last_n": window, "num_predict": 6}
    reply = served.post(GENERATE, prompt="a", raw=True, stream=False, logit_bias=bias, options=options)
    assert reply["response"] == {1: "bababa", 3: "bcdabc", -1: "bcdefg"}[window]


def test_thoughts_and_whole_calls_come_in_their_own_fields(served):
    calls = "".join(f'<tool_call>\n{{"name": "f", "arguments": {{"a": {n}}}}}\n</tool_call>' for n in (1, 2))
    body = {"messages": HI, "tools": TOOLS, "think": True, **force(f"Hm</think>So{calls}")}
    streamed = [ollama.ChatResponse(**line).message for line in lines(served, CHAT, **body)]
    whole = ollama.ChatResponse(**served.post(CHAT, **body, stream=False))
    assert whole.done_reason == "stop"
    for messages in (streamed, [whole.message]):
        assert "".join(message.thinking or "" for message in messages) == "Hm"
        assert "".join(message.content for message in messages) == "So"
        made = [call.function for message in messages for call in message.tool_calls or ()]
        assert [(function.name, function.arguments) for function in made] == [("f", {"a": 1}), ("f", {"a": 2})]
    cut = served.post(CHAT, **body, stream=False, options={"num_predict": 40})
    assert (cut["done_reason"], "tool_calls" in cut["message"]) == ("length", False)


def test_think_reaches_the_template_and_is_on_by_default(served):
    endings = [rendered(served, CHAT, messages=HI, think=think).rpartition("assistant\n")[2] for think in (None, "low")]
    assert endings == ["<think>\n"] * 2
    assert rendered(served, GENERATE, prompt="a", think=False).endswith("<think></think>")
    reply = served.post(GENERATE, prompt="a", think=True, stream=False, **force("Hm</think>So"))
    assert (reply["thinking"], reply["response"]) == ("Hm", "So")


def test_results_find_their_calls_by_id_name_or_order():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "fgg"] + [{"id": "x", "function": {"name": "g"}}]
    results = [{"tool_call_id": "x", "tool_name": "g"}, {"tool_name": "g"}, {}, {"tool_name": "g"}, {"tool_name": "h"}]
    given = [{"role": "Assistant", "tool_calls": calls}, *({"role": "tool", **result} for result in results)]
    asking, *answers = messages_of(list(map(OllamaMessage.read, given)))
    ids = [call["id"] for call in asking["tool_calls"]]
    assert [answer["tool_call_id"] for answer in answers] == ["x", ids[1], ids[0], ids[2], None]
    assert (len(set(ids)), [answer["name"] for answer in answers]) == (4, list("ggfgh"))


def test_history_reaches_the_prompt_and_a_last_answer_is_continued(served):
    call = {"role": "assistant", "thinking": "Hm", "tool_calls": [{"function": {"name": "f", "arguments": {"a": [1]}}}]}
    messages = [*HI, call, {"role": "tool", "tool_name": "f", "content": "ok"}]
    history = turn("user", "Hi") + turn("assistant", 'Hmf{"a": [1]}') + turn("tool", "ok") + "<|im_start|>assistant\n"
    for begun, ending in (("", "<think>\n"), ("Well", "Well")):
        assert rendered(served, CHAT, messages=[*messages, {"role": "assistant", "content": begun}]) == history + ending


def test_a_format_constrains_the_answer(served):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    ask = {"think": False, "options": {"seed": 0, "num_predict": 200}}
    assert json.loads(served.ollama.chat("m", HI, format=schema, **ask).message.content) == {"a": 1}
    assert served.ollama.generate("m", "a", format="json", **ask).response.lstrip().startswith("{")
    assert (
        served.ollama.generate("m", "a", format="", **ask).response == served.ollama.generate("m", "a", **ask).response
    )


def test_logprobs_are_those_of_the_other_apis(served):
    wanted = served.post(
        "/v1/chat/completions", messages=HI, max_tokens=12, temperature=0, top_logprobs=2, **NO_THOUGHTS
    )
    body = {"messages": HI, "options": SHORT, "think": False, "logprobs": True, "top_logprobs": 2}
    streamed = [entry for line in lines(served, CHAT, **body) for entry in line.get("logprobs", ())]
    assert (
        streamed == served.post(CHAT, **body, stream=False)["logprobs"] == wanted["choices"][0]["logprobs"]["content"]
    )


def test_a_special_token_can_be_a_stop(served):
    (token,) = served.post("/tokenize", prompt="<|im_start|>", add_special_tokens=False)["tokens"]
    options = SHORT | {"stop": ["<|im_start|>"]}
    reply = served.post(GENERATE, prompt="a", raw=True, stream=False, options=options, logit_bias={token: 100})
    assert (reply["response"], reply["done_reason"], reply["eval_count"]) == ("", "stop", 1)


def test_generate_writes_its_prompt_in_each_way(served):
    opening = "<|im_start|>assistant\n<think>\n"
    assert rendered(served, GENERATE, prompt="a", system="s") == turn("system", "s") + turn("user", "a") + opening
    assert rendered(served, GENERATE, prompt="a", system="s", template="{{ .System }}{ {{- .Prompt }}") == "s{a"
    for ours, theirs in (({"raw": True}, {}), ({"suffix": "z"}, {"suffix": "z"})):
        reply = served.ollama.generate("m", "<|im_start|>a", options=SHORT, **ours)
        wanted = served.post("/v1/completions", prompt="<|im_start|>a", max_tokens=12, temperature=0, **theirs)
        assert reply.response == wanted["choices"][0]["text"]
        assert (reply.prompt_eval_count, reply.context is None) == (wanted["usage"]["prompt_tokens"], "raw" in ours)


def test_a_context_goes_on_as_the_chat_would(served):
    *_, first = lines(served, GENERATE, prompt="a", system="sys", **force("Hm</think>Yes"))
    turns = [
        turn(*one) for one in (("system", "sys"), ("user", "a"), ("assistant", "<think>\nHm</think>Yes"), ("user", "b"))
    ]
    wanted = "".join(turns) + "<|im_start|>assistant\n<think>\n"
    assert rendered(served, GENERATE, prompt="b", system="sys", context=first["context"]) == wanted
    reply = served.post(GENERATE, prompt="b", context=first["context"], stream=False, **force("Oh</think>No"))
    assert served.post("/detokenize", tokens=reply["context"])["prompt"] == wanted + "Oh</think>No"


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        ("{{ if .System }}<{{ .System }}>{{ else }}-{{ end }} {{- .Prompt -}} \n!", "-p!"),
        ("{{if .Prompt}}{{if .System}}a{{else}}b{{end}}{{else}}{{if .Prompt}}c{{end}}{{end}}{x}", "b{x}"),
        ("{{ .Prompt }}={{ .Response }}<end>", "p="),
        ("{{ range .Messages }}{{ .Role }}:{{ .Content }}{{ end }}{{ .Suffix }}", "user:pz"),
        ("{{ .Prompt | shout }}", None),
        ('{{ printf "%999999999s" .Prompt }}', None),
        ("{{ if .Prompt }}", None),
        ("{{ .Prompt", None),
        ("{{ end }}", None),
    ],
)
def test_a_request_s_template_is_read_or_refused(served, template, wanted):
    body = {"prompt": "p", "suffix": "z", "template": template}
    if wanted:
        assert rendered(served, GENERATE, **body) == wanted
    else:
        with pytest.raises(ollama.ResponseError, match="template cannot be used") as refusal:
            served.ollama.generate("m", **body)
        assert refusal.value.status_code == 400


@pytest.mark.parametrize("num_ctx", [None, 200])
def test_what_is_too_long_is_shortened_unless_the_request_forbids_that(served, num_ctx):
    old = [{"role": role, "content": f"{role} {n}"} for n in range(40) for role in ("user", "assistant")]
    system, text = {"role": "system", "content": "Obey"}, "begin" + "x" * 700 + "end"
    options = {"num_ctx": num_ctx, "num_predict": 1, "num_keep": 5}
    for path, body, kept in (
        (CHAT, {"messages": [system, *old, *HI]}, ["Obey", "user 39", "Hi"]),
        (GENERATE, {"prompt": text, "system": "Obey"}, ["Obey", "begin", "end"]),
        (GENERATE, {"prompt": text, "raw": True}, ["begin", "end"]),
        (GENERATE, {"prompt": text, "suffix": "after"}, ["end", "after"]),
        (GENERATE, {"prompt": "Hi", "context": [65] * 700}, ["Hi"]),
    ):
        body["options"] = options
        assert 60 < served.post(path, **body, stream=False)["prompt_eval_count"] <= (num_ctx or CONTEXT - 1)
        prompt = rendered(served, path, **body)
        assert all(part in prompt for part in kept), prompt
        assert "maximum context length" in refusal(served, path, **body, truncate=False)
    assert "maximum context length" in refusal(served, GENERATE, prompt=text, options=options, shift=False)
    assert "A prompt is shortened" in served.log


def test_only_without_shift_does_num_ctx_end_the_output(served):
    body = {"prompt": "abc", "raw": True, "stream": False, "ignore_eos": True, "options": SHORT | {"num_ctx": 8}}
    assert [served.post(GENERATE, **body, shift=shift)["eval_count"] for shift in (True, False)] == [12, 5]


def test_num_predict_is_a_limit_only_if_it_is_positive(served):
    for num_predict in (0, -1, -2):
        body = {"prompt": "a", "raw": True, "stream": False, "options": {"num_predict": num_predict}}
        assert served.post(GENERATE, **body, **force("abc"))["response"] == "abc"


def test_fields_are_named_in_any_case(served):
    body = {"Model": "m", "Messages": [{"Role": "user", "Content": "Hi"}], "Think": False}
    assert rendered(served, CHAT, **body) == rendered(served, CHAT, messages=HI, think=False)
    assert "not found" in refusal(served, GENERATE, 404, Model="other")
    assert served.post(GENERATE, Model="m", Keep_Alive=0).items() >= {"model": "m", "done_reason": "unload"}.items()


@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "object", "properties": {"a": {"type": "integer, string", "description": ""}}},  # Python's, of a union
        {"type": "", "properties": None},  # Go's, of a function without any
        {"type": "object", "properties": {"a": {"type": ["integer", "null"], "enum": None}}, "required": None},
    ],
)
def test_tools_are_taken_as_the_official_clients_write_them(served, parameters):
    tools = [{"type": "", "function": {"name": "f", "parameters": parameters}}]
    call = force('<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>')
    reply = served.post(CHAT, messages=HI, tools=tools, think=False, stream=False, **call)
    assert reply["message"]["tool_calls"][0]["function"]["arguments"] == {"a": 1}
    assert served.post(CHAT, messages=HI, tools=tools, stream=False, options=SHORT)["done"]


def test_an_empty_request_loads_or_unloads(served):
    assert served.ollama.generate("m").done_reason == served.ollama.chat("m").done_reason == "load"
    assert served.ollama.generate("m", keep_alive=0).done_reason == "unload"
    assert served.ollama.chat("m", [], keep_alive="0s").done_reason == "unload"
    assert served.ollama.chat("m", HI, keep_alive=0, options=SHORT).eval_count == 12


def test_durations():
    given = [0, 2.5, "0", "30", "500ms", "1h30m", "1.5s", -1, "-1m", "2562047h47m16.854775807s", 10**400]
    assert list(map(duration_seconds, given)) == [0, 2.5, 0, 30, 0.5, 5400, 1.5, *[math.inf] * 4]
    assert set(map(duration_seconds, ["", "soon", "5 m", "1d", "m", True, [], math.nan, "1" * 999])) == {None}


@pytest.mark.parametrize(
    ("field", "named"),
    [
        ({"options": {"typical_p": 0.7}}, "options.typical_p"),
        ({"options": {"top_k": 1.5}}, "options.top_k"),
        ({"options": {"temperature": "hot"}}, "options.temperature"),
        ({"options": []}, "options"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"format": "xml"}, "format"),
        ({"think": "hard"}, "think"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"raw": True, "system": "s"}, "system"),
        ({"context": [10**6]}, "context"),
        ({"images": ["AAAA"]}, "images[0]"),
        ({"width": 512}, "width"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(served, field, named):
    assert named in refusal(served, GENERATE, prompt="a", **field)


def test_every_error_under_api_is_a_string(served):
    for path in (CHAT, GENERATE, "/api/embed", "/api/embeddings", "/api/show"):
        assert "'m'" in refusal(served, path, 404, model="other", keep_alive=0)
    assert "cannot embed" in refusal(served, "/api/embed", input="a")
    assert "no route" in refusal(served, "/api/nothing", 404) + refusal(served, CHAT, 405, "GET")
    for path in ("/api/create", "/api/copy", "/api/push", "/api/blobs/sha256:00"):
        assert "does not" in refusal(served, path)
    with pytest.raises(ollama.ResponseError, match=r"^The API key is missing or wrong.*401"):
        ollama.Client(served.url, headers={"authorization": "Bearer x"}, trust_env=False).list()
    *_, last = lines(served, GENERATE, prompt="a", raw=True, allowed_token_ids=[ord("a")], **force("ab"))
    assert "No token is left" in last["error"]


def test_without_their_flags_nothing_is_pulled_or_deleted(served):
    assert served.ollama.pull("m:latest").status == "success"
    assert [part.status for part in served.ollama.pull("m", stream=True)] == ["success"]
    assert "--allow-pull" in refusal(served, "/api/pull", 403, model="owner/name")
    assert "--allow-delete" in refusal(served, "/api/delete", 403, "DELETE", model="", name="m")


def test_the_model_is_listed_and_shown_as_clients_need_it(served):
    (listed,), (running,), shown = served.ollama.list().models, served.ollama.ps().models, served.ollama.show("m")
    assert (listed.model, len(listed.digest), listed.details.format) == ("m:latest", 64, "safetensors")
    assert listed.size > 0 < running.size
    assert (running.name, running.digest, running.context_length) == ("m:latest", listed.digest, CONTEXT)
    assert shown.capabilities == ["completion", "tools", "thinking", "insert"]
    assert shown.modelinfo[shown.modelinfo["general.architecture"] + ".context_length"] == CONTEXT
    assert (shown.parameters.split(), ".Suffix" in shown.template) == (["num_ctx", str(CONTEXT)], True)
    assert served.post("/api/show", name="m") == served.post("/api/show", model="m:latest")
    assert all(part.isdigit() for part in served.http.get("/api/version").json()["version"].split("."))


def test_probes_find_ollama_on_its_port_and_browsers_the_page(served):
    assert all(served.http.head(path).status_code == 200 for path in ("/", "/api/tags", "/api/version"))
    assert served.http.get("/", headers={"host": "localhost:11434"}).text == "Ollama is running"
    for headers in ({}, {"host": "localhost:11434", "accept": "text/html"}):
        assert served.http.get("/", headers=headers).headers["content-type"].startswith("text/html")


def test_embeddings_have_length_one_and_are_cut_to_fit(embedder):
    texts = ["ab", "c" * 80]
    data = embedder.post("/v1/embeddings", input=texts, truncate_prompt_tokens=-1)["data"]
    raw = np.array([entry["embedding"] for entry in data])
    for dimensions in (None, 5, 10**6):
        reply, kept = embedder.ollama.embed("m", texts, dimensions=dimensions), raw[:, :dimensions]
        np.testing.assert_allclose(reply.embeddings, kept / np.linalg.norm(kept, axis=1, keepdims=True), atol=1e-6)
        assert reply.prompt_eval_count == 52
    assert embedder.ollama.embeddings("m", "ab").embedding == raw[0].tolist()
    assert embedder.ollama.embed("m", texts, options={"num_ctx": 10}).prompt_eval_count == 12
    for body in ({"input": texts}, {"input": "c" * 20, "options": {"num_ctx": 10}}):
        assert "set truncate" in refusal(embedder, "/api/embed", **body, truncate=False)
    assert embedder.ollama.embed("m", []).embeddings == embedder.ollama.embeddings("m", "").embedding == []
    assert embedder.ollama.show("m").capabilities == ["embedding"]
    assert "cannot generate" in refusal(embedder, CHAT, messages=HI)


def test_a_whole_corpus_is_embedded_in_one_request(embedder):
    vectors = embedder.post("/api/embed", input=["a"] * limits.MAX_SEQUENCES + ["b"], dimensions=2)["embeddings"]
    assert vectors[-2:] == embedder.post("/api/embed", input=["a", "b"], dimensions=2)["embeddings"]
    assert "limit" in refusal(embedder, "/api/embed", input=["a"] * (limits.MAX_CORPUS_TEXTS + 1))


def test_a_form_s_content_type_is_read_as_json_but_not_from_a_foreign_page(embedder):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    assert embedder.http.post("/api/embed", content='{"input": "a"}', headers=headers).json()["embeddings"]
    foreign = embedder.http.post("/api/embed", content='{"input": "a"}', headers={"origin": "https://example.com"})
    assert (foreign.status_code, "may not use" in foreign.json()["error"]) == (403, True)


def test_on_ollama_s_port_local_pages_and_apps_may_read_replies(embedder):
    def allowed(origin, host="localhost:11434"):
        headers = {"host": host, "origin": origin, "access-control-request-method": "POST"}
        replies = embedder.http.options(CHAT, headers=headers), embedder.http.get("/api/tags", headers=headers)
        return [reply.headers.get("access-control-allow-origin") for reply in replies]

    for origin in ("http://localhost:5173", "app://obsidian.md"):
        assert (allowed(origin), allowed(origin, "localhost:8000")) == ([origin] * 2, [None] * 2)
    for origin in ("https://example.com", "http://localhost.example.com", "null"):
        assert allowed(origin) == [None] * 2


def test_a_root_path_named_api_leaves_the_other_apis_their_errors(embedder):
    assert embedder.http.post("/v1/embeddings", json={}).json()["error"]["param"] == "input"


def test_images_are_bare_base64_and_never_a_url(tmp_path):
    with Server(write_dummy_vlm(tmp_path), *FLAGS, "--load-format", "dummy") as server:
        client, image = server.ollama, png(0)
        part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(0)}"}}
        messages = [{"role": "user", "content": [part, "Hi"]}]
        wanted = server.post("/v1/chat/completions", messages=messages, max_tokens=12, temperature=0)
        chat = client.chat("m", [HI[0] | {"images": [image]}], options=SHORT)
        first = client.generate("m", "Hi", images=[image], options=SHORT)
        assert chat.message.content == first.response == wanted["choices"][0]["message"]["content"]
        assert chat.prompt_eval_count == first.prompt_eval_count == wanted["usage"]["prompt_tokens"]
        assert len(first.context) == first.prompt_eval_count - NUM_ROWS + first.eval_count
        assert client.generate("m", "Hi", images=[image], context=first.context, options=SHORT).done
        assert client.generate("m", "a[img-0]", images=[image], raw=True, options=SHORT).prompt_eval_count > NUM_ROWS
        wrapped = base64.encodebytes(image).decode()  # in lines, as the base64 command writes it
        assert (
            server.post(GENERATE, prompt="Hi", images=[wrapped], stream=False, options=SHORT)["response"]
            == first.response
        )
        assert "vision" in client.show("m").capabilities
        for bad in (f"{server.url}/health", "/etc/hostname", "AAAA", ""):
            assert "images[0]" in refusal(server, GENERATE, prompt="a", images=[bad])
        assert "/health" not in server.log.replace(server.url + "/health", "")
        assert "does not support thinking" in refusal(server, CHAT, messages=HI, think=True)


def test_a_model_is_pulled_used_kept_and_deleted_where_the_flags_allow(tiny, tmp_path):
    flags = ("--allow-pull", "--allow-delete", "--download-dir", tmp_path / "hub")
    with Hub(tiny("qwen2")) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "OLLAMA_MODELS": str(tmp_path / "none")}
        with Server([], *FLAGS, *flags, env=env) as server:
            client, name = server.ollama, "owner/name"
            assert "not found" in refusal(server, CHAT, 404, model=name, messages=HI)
            for other in ("llama3.2", str(tiny("qwen2")), "../name"):
                assert "not a name on the Hugging Face Hub" in refusal(server, "/api/pull", 404, model=other)
            assert (hub.requests, client.list().models) == ([], [])

            *parts, last = client.pull(f"hf.co/{name}", stream=True)
            weights = [part for part in parts if part.status == "pulling model.safetensors"][-1]
            assert (last.status, weights.completed) == ("success", weights.total)
            assert [model.model for model in client.list().models] == [f"{name}:latest"]
            assert ("completion" in client.show(name).capabilities, client.ps().models) == (True, [])

            assert client.generate(f"hf.co/{name}", "a", options=SHORT, keep_alive="1000h").load_duration > 1
            (running,) = client.ps().models
            assert round((running.expires_at.timestamp() - time.time()) / 3600) == 1000
            client.generate(name, "a", options=SHORT, keep_alive=0)
            wait_for(lambda: not client.ps().models)

            assert client.delete(f"{name}:latest").status == "success"
            assert (client.list().models, list(tmp_path.glob("hub/models--*"))) == ([], [])
            assert "has been downloaded" in refusal(server, "/api/delete", 404, "DELETE", model=name)
