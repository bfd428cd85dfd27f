"""Media in the requests of each API, through the makers' own clients, and in batch files."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.commands import headrace
from support.media_inputs import NUM_ROWS, SLOT, data_url, encoded, png, write_dummy_vlm
from support.servers import HI, Server

from headrace.server import limits

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
FLAGS = ("--load-format", "dummy", "--num-threads", 1, "--kv-cache-tokens", 4096)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_dummy_vlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="module")
def silent_host():
    """It takes connections, and answers none."""
    with socket.create_server(("127.0.0.1", 0), backlog=64) as host:
        host.settimeout(60)
        yield host


@pytest.fixture(scope="module")
def served(folder, silent_host):
    allowed = ("--allowed-media-domains", f"127.0.0.1:{silent_host.getsockname()[1]}")
    with Server(folder, *FLAGS, *allowed, env={"no_proxy": "*"}) as served:
        yield served


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def input_image(seed):
    return {"type": "input_image", "image_url": data_url(seed), "detail": "auto"}


def block(seed):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(seed)}}


def test_the_three_apis_give_one_prompt(served):
    def chat(seed, **fields):
        messages = user(image_url(data_url(seed)), {"type": "text", "text": "Why?"})
        return served.openai.chat.completions.create(
            model="m", messages=messages, max_tokens=1, temperature=0, logprobs=True, **fields
        )

    first, other = chat(1), chat(2)
    count, logprob = first.usage.prompt_tokens, first.choices[0].logprobs.content[0].logprob
    assert other.choices[0].logprobs.content[0].logprob != logprob
    asked = {"model": "m", "input": user(input_image(1), {"type": "input_text", "text": "Why?"})}
    response = served.post(RESPONSES, **asked, max_output_tokens=1, temperature=0, top_logprobs=1)
    assert (
        response["usage"]["input_tokens"] == served.openai.responses.input_tokens.count(**asked).input_tokens == count
    )
    assert response["usage"]["input_tokens_details"]["cached_tokens"] == 16  # a block with the image's tokens
    asked = {"model": "m", "messages": user(block(1), {"type": "text", "text": "Why?"})}
    usage = served.anthropic.messages.create(**asked, max_tokens=1).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (count - 16, 16)
    assert served.anthropic.messages.count_tokens(**asked).input_tokens == count
    tokens = served.post("/tokenize", messages=user(image_url(data_url(1)), "Why?"))["tokens"]
    assert (len(tokens), tokens.count(SLOT)) == (count, NUM_ROWS)
    later = served.openai.responses.input_tokens.count(model="m", previous_response_id=response["id"], input="?")
    assert later.input_tokens > count
    larger = chat(1, extra_body={"mm_processor_kwargs": {"size": {"longest_edge": 64}}})
    assert larger.usage.prompt_tokens > count + 4 * NUM_ROWS


def test_an_image_in_a_tools_result(served):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": ["Seen", image_url(data_url(1))]}
    tokens = served.post("/tokenize", messages=[*HI, {"role": "assistant", "tool_calls": [call]}, result])["tokens"]
    assert tokens.count(SLOT) == NUM_ROWS
    items = [
        {"type": "function_call", "call_id": "a", **call["function"]},
        {"type": "function_call_output", "call_id": "a", "output": ["Seen", input_image(1)]},
    ]
    assert served.post(f"{RESPONSES}/input_tokens", input=[*HI, *items])["input_tokens"] == len(tokens)
    turns = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
        *user({"type": "tool_result", "tool_use_id": "a", "content": ["Seen", block(1)]}),
    ]
    assert served.post(f"{MESSAGES}/count_tokens", messages=[*HI, *turns])["input_tokens"] == len(tokens)


def test_a_large_image_is_not_taken_for_text(served):
    photo = image_url(data_url(1, 1024))
    assert len(photo["image_url"]["url"]) > limits.MAX_TEXT_BYTES
    probs = [served.post("/classify", messages=user(one), labels=["a", "b"]) for one in (photo, image_url(data_url(1)))]
    assert probs[0]["data"] != probs[1]["data"]


def test_truncation_drops_an_image_only_with_its_turn(served):
    items = [*user(input_image(1)), {"role": "assistant", "content": "b" * 900}, *user("a" * 2000, input_image(2))]
    shorter = served.post(RESPONSES, input=items, truncation="auto", max_output_tokens=1)["usage"]["input_tokens"]
    assert 800 < shorter < 1024
    items[-1]["content"][-1] = {"type": "input_image", "image_url": "data:;base64,AAAA"}
    assert "input[2].content[1]" in served.http.post(RESPONSES, json={"input": items, "truncation": "auto"}).text


def test_a_refusal_names_the_part_and_a_remedy(served, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(1))
    with socket.create_server(("127.0.0.1", 0)) as other_host:
        for part, message in (
            (image_url(f"http://127.0.0.1:{other_host.getsockname()[1]}/a.png"), "--allowed-media-domains"),
            (image_url(path.as_uri()), "--allowed-local-media-path"),
            ({"type": "image", "path": str(path)}, "--allowed-local-media-path"),
            ({"type": "image", "image": [[str(path)]]}, "must be a URL"),
            (image_url(data_url(1)[:82]), "messages[0].content[1] (image_url): "),
            ({"type": "input_image", "file_id": "a"}, "Send its data"),
            ({"type": "image_url"}, "has no image"),
            ({"type": "image_url", "image_url": {"url": data_url(1), "detail": "some"}}, "detail"),
            ({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, "takes no audio"),
        ):
            response = served.http.post(CHAT, json={"messages": user("a", part)})
            assert (response.status_code, message in response.text) == (400, True), response.text
            assert "messages[0].content[1]" in response.text
        other_host.setblocking(False)
        with pytest.raises(BlockingIOError):
            other_host.accept()


def test_text_does_not_wait_for_downloads(served, silent_host):
    body = {"messages": user(image_url(f"http://127.0.0.1:{silent_host.getsockname()[1]}/a.png"))}
    with ThreadPoolExecutor(limits.MAX_MEDIA_REQUESTS) as clients:
        waiting = [clients.submit(served.http.post, CHAT, json=body) for _ in range(limits.MAX_MEDIA_REQUESTS)]
        connections = [silent_host.accept()[0] for _ in waiting]
        assert served.post(CHAT, messages=HI, max_tokens=1)["choices"]
        for connection in connections:
            connection.close()
        assert all("cannot be fetched" in one.result().text for one in waiting)


def test_a_batch_file_with_a_local_image(folder, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(1))
    lines = [
        {"url": CHAT, "body": {"messages": user(image_url(url)), "max_tokens": 1, "temperature": 0, "logprobs": True}}
        for url in (path.as_uri(), data_url(1), data_url(2))
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    files = ("-i", tmp_path / "in", "-o", tmp_path / "out", "--allowed-local-media-path", tmp_path)
    assert headrace("run-batch", "--model", folder, *files, *FLAGS)[0] == 0
    rows = map(json.loads, (tmp_path / "out").read_text().splitlines())
    local, same, other = (row["response"]["body"]["choices"] for row in rows)
    assert local == same != other
