"""/v1/completions and the small routes."""

import numpy as np
import pytest
from support.checkpoints import PYTHIA, copy_checkpoint, edit_json
from support.scoring import complete, their_logprobs
from support.servers import HI, Server, force

PATH = "/v1/completions"


@pytest.fixture(scope="module")
def pythia(real):
    with Server(real(PYTHIA)) as running:
        yield running


def text_of(chunks):
    return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


def test_the_client_gets_what_python_gets(server, qwen):
    reply = server.openai.completions.create(model="m", prompt=["ab", "c"], n=2, seed=3, logprobs=0, stop=None)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    local = complete(qwen, "c", temperature=1, seed=3, logprobs=0)
    assert reply.choices[2].text == local.text != reply.choices[3].text
    assert sum(reply.choices[2].logprobs.token_logprobs) == server.same(local.cumulative_logprob)
    assert (reply.object, reply.usage.prompt_tokens, reply.usage.total_tokens - reply.usage.completion_tokens) == (
        "text_completion",
        3,
        3,
    )


def test_a_stream_has_one_id_and_usage_at_its_end(server):
    body = {"prompt": "x" * 40, "seed": 1, "max_tokens": 30, "echo": True, "logprobs": 2, "ignore_eos": True}
    whole = server.post(PATH, **body)["choices"][0]
    *chunks, last = server.chunks(PATH, **body, stream_options={"include_usage": True, "continuous_usage_stats": True})
    assert len({chunk["id"] for chunk in (*chunks, last)}) == 1
    assert text_of(chunks) == whole["text"]
    assert {
        key: [x for c in chunks for x in c["choices"][0]["logprobs"][key]] for key in whole["logprobs"]
    } == server.same(whole["logprobs"])
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(range(1, 31))
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 30)


def test_characters_split_over_tokens(smol_server):
    text = "A 世🦊 삼겹살"
    for limit in range(1, 20):
        body = {"prompt": "Hello", "max_tokens": limit, "temperature": 0, **force(text)}
        whole = smol_server.post(PATH, **body)["choices"][0]["text"]
        assert text_of(smol_server.chunks(PATH, **body)) == whole
        assert text.startswith(whole.removesuffix("\ufffd"))
    assert whole == text


def test_stop_strings_withhold_only_what_could_begin_one(smol_server):
    chunks = smol_server.chunks(PATH, prompt="Hello", stop=[", 7, 8"], **force("5, 6, 7, 8, 9"))
    assert (text_of(chunks), chunks[-1]["choices"][0]["finish_reason"]) == ("5, 6", "stop")
    chunks = smol_server.chunks(PATH, prompt="Hello", logit_bias={"7042": 100}, max_tokens=3, stop="z" * 40)
    assert text_of(chunks[:1]) == " Paris"


@pytest.mark.parametrize("max_tokens", [1, 0])
def test_echo_scores_the_prompt_as_lm_eval_needs(pythia, real, max_tokens):
    prompt = [510, 5347, 273, 6181, 310, 7785]
    choice = pythia.post(PATH, prompt=[prompt], echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)["choices"][
        0
    ]
    scores = choice["logprobs"]
    assert {len(values) for values in scores.values()} == {6 + max_tokens}
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    np.testing.assert_allclose(scores["token_logprobs"][1:6], their_logprobs(real(PYTHIA), prompt), atol=0.02)
    assert scores["token_logprobs"][2] == max(scores["top_logprobs"][2].values())  # " of" is the likeliest
    assert choice["text"].startswith("The capital of France is Paris")
    assert all(
        choice["text"][at:].startswith(token) for at, token in zip(scores["text_offset"], scores["tokens"], strict=True)
    )


def test_scores_ignore_the_filters(pythia):
    body = {"prompt": "one two three", "echo": True, "logprobs": 5, "max_tokens": 2}
    filtered, greedy = pythia.post(PATH, **body, temperature=1, top_k=1), pythia.post(PATH, **body, temperature=0)
    assert filtered["choices"] == greedy["choices"]


def test_spare_ids_and_a_large_max_tokens(pythia):
    assert pythia.post(PATH, prompt=[12092, 50300], echo=True, max_tokens=0)["choices"][0]["text"] == "Hello"
    assert pythia.http.post(PATH, json={"prompt": [50304]}).status_code == 400
    reply = pythia.post(PATH, prompt=[15] * 2040, max_tokens=65535, ignore_eos=True)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (8, "length")


def test_a_cache_hit_is_reported_and_changes_nothing(server):
    body = {"prompt": "cached " * 43, "temperature": 0, "logprobs": 1}
    cold, warm, salted = server.post(PATH, **body), server.post(PATH, **body), server.post(PATH, **body, cache_salt="s")
    assert warm["choices"] == server.same(cold["choices"]) == salted["choices"]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (cold, warm, salted)] == [0, 288, 0]


def test_the_model_s_defaults_and_the_fingerprint(server, tiny, tmp_path):
    edit_json(copy_checkpoint(tiny("qwen2"), tmp_path) / "generation_config.json", repetition_penalty=1.3)
    body = {"prompt": "x", "temperature": 0, "max_tokens": 60, "ignore_eos": True}
    with (
        Server(tmp_path, "--num-threads", 1, "--backend", server.backend) as same,
        Server(tiny("qwen2"), "-q", "int8") as rounded,
    ):
        assert same.post(PATH, **body)["choices"] == server.post(PATH, **body, repetition_penalty=1.3)["choices"]
        assert same.post(PATH, **body, repetition_penalty=1)["choices"] == server.post(PATH, **body)["choices"]
        first, second, third = (one.post(PATH, **body)["system_fingerprint"] for one in (server, same, rounded))
        assert first == second != third


def test_models_and_tokens(server):
    (model,) = server.openai.models.list()
    assert (model.id, model.max_model_len, server.openai.models.retrieve("m").id) == ("m", 1024, "m")
    assert server.post("/tokenize", prompt="aé", add_special_tokens=False)["tokens"] == [97, 195, 169]
    assert server.post("/detokenize", tokens=[97, 195, 169]) == {"prompt": "aé"}
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|endoftext|>"
    chatted = server.post("/v1/chat/completions", messages=HI, max_tokens=1, return_token_ids=True)
    assert server.post("/tokenize", messages=HI)["tokens"] == chatted["prompt_token_ids"]
    assert PATH in server.http.get("/openapi.json").json()["paths"]


def test_metrics_count_what_happened(server):
    names = [
        "prompt_tokens_total",
        "generation_tokens_total",
        "inter_token_latency_seconds_count",
        "request_prompt_tokens_sum",
    ]

    def counts():
        return np.array([*map(server.metric, names), server.metric("request_success_total", finished_reason="length")])

    before = counts()
    server.post(PATH, prompt="abc", max_tokens=5, ignore_eos=True)
    assert (counts() - before).tolist() == [3, 5, 4, 3, 1]
    assert server.metric("num_requests_running") == server.metric("kv_cache_usage_perc") == 0


def test_offsets_pass_over_tokens_that_the_text_lacks(server):
    body = {
        "prompt": "Hi",
        "echo": True,
        "logprobs": 0,
        "max_tokens": 2,
        "logit_bias": {"257": 100},
        "ignore_eos": True,
    }
    choice = server.post(PATH, **body)["choices"][0]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("Hi", [0, 1, 2, 2])


def test_allowed_tokens_and_bad_words(server):
    body = {"prompt": "x", "n": 8, "seed": 0, "max_tokens": 20, "allowed_token_ids": list(b"ab")}
    free, barred = (
        [choice["text"] for choice in server.post("/v1/completions", **body, bad_words=words)["choices"]]
        for words in ([], ["aa", "bb"])
    )
    assert (set("".join(free)), set(barred) <= {"ab" * 10, "ba" * 10}, free != barred) == ({"a", "b"}, True, True)
