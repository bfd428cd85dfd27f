"""`headrace chat` in a pseudo-terminal: against a scripted server that notes what it is sent, and a tiny model."""

import base64
import http.server
import json
import threading

import pytest
from support.commands import headrace
from support.hub import dead_endpoint
from support.terminal import Terminal

from headrace.cli.chat import slash_commands
from headrace.cli.chat.images import read_image
from headrace.cli.chat.remote import RemoteChat
from headrace.cli.chat.session import Session
from headrace.core.errors import HeadraceError
from headrace.core.sampling_params import SamplingParams

CONTEXT = 400  # characters, which the scripted server takes for tokens
UP, CTRL_C, CTRL_D = "\x1b[A", "\x03", "\x04"


class Script(http.server.BaseHTTPRequestHandler):
    """It answers "Yes." unless the last message names another behaviour."""

    def do_GET(self):
        kinds = {"embedder": "embedding", "talker": "completion"}
        self.answer(200, {"data": [{"id": name, "capabilities": [kind]} for name, kind in kinds.items()]})

    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        count = sum(len(message["content"]) for message in body["messages"])
        if self.headers["Authorization"] != "Bearer key":
            self.answer(401, {"error": {"message": "The key is wrong."}})
        elif self.path == "/tokenize":
            self.answer(*(200, {"count": count, "max_model_len": CONTEXT}) if server.can_measure else (404, {}))
        elif count > CONTEXT:
            self.answer(400, {"error": {"message": "It is too long.", "code": "context_length_exceeded"}})
        else:
            server.bodies.append(body)
            self.stream(body["messages"][-1]["content"])

    def answer(self, status, body=None):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b"" if body is None else json.dumps(body).encode())

    def stream(self, asked):
        def send(reason=None, **delta):
            self.wfile.write(
                f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': reason}]})}\n\n".encode()
            )

        self.answer(200)
        if asked == "think":
            send(reasoning="Hmm\x1b[2J")
        for piece in ("\x1b", "]52;c;eA==\x07\x9b2J\rok") if asked == "escape" else ("Yes.",):
            send(content=piece)
        if asked == "go on":
            self.rfile.read(1)
            self.server.hung_up.set()
        elif asked != "die":
            send("stop")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def script():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Script) as server:
        server.bodies, server.hung_up, server.can_measure = [], threading.Event(), True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


def open_chat(script, state, *flags):
    env = {"XDG_STATE_HOME": str(state), "HEADRACE_API_KEY": "key"}
    return Terminal("chat", "--url", script.url, "--temperature", "0.5", *flags, env=env)


@pytest.fixture(scope="module")
def running(script, state):
    with open_chat(script, state) as terminal:
        assert "Talking with talker" in terminal.until_prompt()
        yield terminal


@pytest.fixture
def chat(running, script):
    running.enter("/clear")
    script.bodies.clear()
    return running


def contents(script):
    return [message["content"] for message in script.bodies[-1]["messages"]]


@pytest.mark.parametrize(
    "keys",
    [
        "\x1b[200~  one\r\n\n\ttwo é\rthree\n\x1b[201~",
        "  one\r\r\ttwo é\rthree",
        "  one\r\n\r\n\ttwo é\r\nthree",
        "  one\x1b\r\x1b\r\ttwo é\x1b\rthree",
    ],
    ids=["marked", "unmarked", "unmarked with CRLF", "Alt-Enter"],
)
def test_a_paste_is_one_turn(chat, script, keys):
    chat.enter(keys)
    assert (len(script.bodies), contents(script)) == (1, ["  one\n\n\ttwo é\nthree"])


def test_only_the_flags_that_were_given_are_sent(chat, script):
    assert "Yes.\n" in chat.enter("Hi")
    sent = {name: value for name, value in script.bodies[0].items() if not name.startswith(("stream", "messages"))}
    assert sent == {"model": "talker", "temperature": 0.5}


def test_history_is_recalled_now_and_in_a_later_chat(chat, script, state):
    chat.enter("my secret")
    chat.enter(UP)
    assert contents(script) == ["my secret", "Yes.", "my secret"]
    assert (state / "headrace" / "chat_history").stat().st_mode & 0o077 == 0
    with open_chat(script, state) as later:
        later.until_prompt()
        later.enter(UP)
        assert contents(script) == ["my secret"]
        later.press(CTRL_D)
        assert later.process.wait(120) == 0


def test_help_system_and_clear(chat, script):
    shown = chat.enter("/help")
    assert all(name in shown for name in ("/clear", "/system", "/image", "/exit", "Ctrl-C"))
    chat.enter("a")
    chat.enter("/system Be brief.")
    chat.enter("b")
    assert contents(script) == ["Be brief.", "a", "Yes.", "b"]
    chat.enter("/clear")
    chat.enter("/no_think c")
    assert contents(script) == ["Be brief.", "/no_think c"]
    assert "Be brief.\n" in chat.enter("/system")
    assert "Did you mean /clear?" in chat.enter("/claer")
    chat.enter('/system ""')
    chat.enter("d")
    assert contents(script) == ["/no_think c", "Yes.", "d"]


def test_an_image_goes_with_the_next_message_and_outlives_its_file(chat, script, tmp_path):
    (photo := tmp_path / "my cat.png").write_bytes(b"pixels")
    assert "There is no file" in chat.enter("/image absent.png")
    chat.enter(f"/image {photo}")
    photo.unlink()
    chat.enter("What is it?")
    chat.enter("Sure?")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(b"pixels").decode()}}
    assert contents(script) == [[image, {"type": "text", "text": "What is it?"}], "Yes.", "Sure?"]


def test_ctrl_c_stops_the_reply_and_not_the_program(chat, script):
    chat.press("go on\r")
    chat.until("Yes.")
    chat.press(CTRL_C)
    assert "The reply is stopped." in chat.until_prompt()
    assert script.hung_up.wait(120)
    chat.press("never mind" + CTRL_C)
    assert "Ctrl-D" in chat.until_prompt()
    chat.enter("Hi")
    assert contents(script) == ["go on", "Yes.", "Hi"]


def test_a_full_context_drops_the_oldest_turns_and_says_so(chat, script):
    a, b, c, d = (letter * 90 for letter in "abcd")
    assert not any("dropped" in chat.enter(text) for text in (a, b, c))
    assert "It is too long." in chat.enter("x" * 500)  # and that drops nothing
    assert "The context is full, so the 2 oldest turns are dropped." in chat.enter(d)
    assert contents(script) == [c, "Yes.", d]
    assert "dropped" not in chat.enter("e")


def test_a_reply_cannot_drive_the_terminal(chat, script):
    assert "\\x1b]52;c;eA==\\x07\\x9b2Jok\n" in chat.enter("escape")
    assert "\x1b[2mHmm\\x1b[2J\x1b[0m\n\nYes.\n" in chat.enter("think")
    chat.enter("Hi")
    assert contents(script)[1:4] == ["\x1b]52;c;eA==\x07\x9b2J\rok", "think", "Yes."]


def test_a_cut_reply_does_not_look_finished(chat, script):
    assert "hung up before the reply had ended" in chat.enter("die")
    chat.enter("Hi")
    assert contents(script) == ["Hi"]


def test_a_server_that_cannot_count_tokens(script, monkeypatch, capsys):
    monkeypatch.setattr(script, "can_measure", False)
    params, texts = SamplingParams(max_tokens=None), [letter * 150 for letter in "abc"]
    Session(RemoteChat(script.url + "/v1/", None, "key", params), "S", params).run_typed(
        iter([*texts, "/bye"]).__next__
    )
    assert contents(script) == ["S", texts[1], "Yes.", texts[2]]
    assert "the oldest turn is dropped" in capsys.readouterr().err


def test_a_bad_address_or_key_fails_at_once(script):
    with dead_endpoint(accepts=False) as dead:
        cases = [
            (dead, "key", "Cannot reach"),
            ("localhost:8000", "key", "Give one such as"),
            ("http://[", "", "--url"),
        ]
        for url, key, message in (*cases, (script.url, "old", "wrong.*--api-key"), (script.url, "“key”", "curly")):
            with pytest.raises(HeadraceError, match=message):
                RemoteChat(url, "talker", key, SamplingParams())
    assert "--quantization is for a model that is loaded here" in headrace("chat", "--url", script.url, "-q", "int8")[2]


def test_a_model_in_the_process(tiny, tmp_path):
    flags = "--temperature", 0, "--max-model-len", 256, "--max-tokens", 8, "--num-threads", 1
    (tmp_path / "a.png").write_bytes(b"")
    with Terminal("chat", tiny("qwen2"), *flags, "--no-history", env={"XDG_STATE_HOME": str(tmp_path)}) as chat:
        chat.until_prompt()
        assert "cut after 8 tokens" in chat.enter("a" * 100)
        assert "only text" in chat.enter(f"/image {tmp_path / 'a.png'}")
        assert "the oldest turn is dropped" in chat.enter("b" * 150)
        chat.press("Hi\r/exit\r")  # typed ahead, and so no paste
        assert "cut after 8 tokens" in chat.until("Raise")
        assert chat.process.wait(120) == 0
    assert not (tmp_path / "headrace").exists()


def test_ctrl_c_stops_a_model_in_the_process(slow_model):
    with Terminal("chat", *slow_model, "--ignore-eos", "--seed", 1) as chat:
        chat.until_prompt()
        for _ in range(2):
            chat.press("Hi\r")
            chat.until("\x1b[?2004l")
            chat.until("\N{REPLACEMENT CHARACTER}")  # random bytes soon make one
            chat.press(CTRL_C)
            assert "The reply is stopped." in chat.until_prompt()


@pytest.mark.parametrize("text", ["/etc/hosts is what?", "/think", "/no_think", "/clear the table", "clear", "/"])
def test_other_slashes_are_for_the_model(text):
    assert (slash_commands.parse(text), slash_commands.meant_by(text)) == (None, None)


@pytest.mark.parametrize(
    "form", ["'{} cat.png' Is it Tom's?", r"{}\ cat.png Is it Tom's?", "file://{}%20cat.png Is it Tom's?"]
)
def test_the_name_of_a_dragged_file(tmp_path, form):
    (tmp_path / "my cat.png").write_bytes(b"abc")
    part, text = read_image(form.format(tmp_path / "my"))
    assert (part["image_url"]["url"], text) == ("data:image/png;base64,YWJj", "Is it Tom's?")
