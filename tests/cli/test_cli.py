"""The command, in a process of its own, against local folders and a mock hub."""

import hashlib
import http.server
import json
import threading

import pytest
import typer
from support.commands import headrace
from support.scoring import complete

from headrace.cli.main import app
from headrace.cli.values import count

GREEDY = ["--temperature", "0", "--max-tokens", "12"]


@pytest.fixture
def hub(tiny):
    """The environment that points the hub client at a server with the model ours/tiny, at revisions main and v1."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            repository, _, rest = self.path[1:].partition("/resolve/")
            revision, _, filename = rest.partition("/")
            path, body = tiny("qwen2") / filename, b""
            if repository != "ours/tiny":
                status, code = 401, "GatedRepo" if repository == "ours/gated" else "RepoNotFound"
            elif revision not in ("main", "v1", "a" * 40):
                status, code = 404, "RevisionNotFound"
            else:
                status, code, body = (200, "", path.read_bytes()) if path.is_file() else (404, "EntryNotFound", b"")
            self.send_response(status)
            headers = {"X-Error-Code": code, "X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(body).hexdigest()}
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1", "HF_HUB_OFFLINE": "0"}
        server.shutdown()


def test_generate_writes_only_the_text(tiny, qwen):
    expected = complete(qwen, "a\nb", max_tokens=12).text + "\n"
    assert headrace("generate", tiny("qwen2"), "--prompt", "a\nb", *GREEDY)[:2] == (0, expected)
    piped = "a\r\nb\r\n".encode("utf-8-sig")
    assert headrace("generate", tiny("qwen2"), "--top_k=1", "--max_tokens=12", stdin=piped)[:2] == (0, expected)


def test_generate_takes_a_seed_and_n(tiny, qwen):
    _, output, _ = headrace("generate", tiny("qwen2"), "-p", "a", "--seed", "4", "--n", "2", "--max-tokens", "9")
    assert output.startswith(complete(qwen, "a", temperature=1, seed=4, max_tokens=9).text + "\n\n")


def test_chat_remembers_until_cleared_and_survives_a_long_message(tiny):
    def replies(*lines, encoding="utf-8"):
        status, output, errors = headrace("chat", tiny("qwen2"), *GREEDY, stdin="\n".join(lines).encode(encoding))
        assert status == 0
        return output, errors

    once, _ = replies("Hi")
    output, errors = replies("Hi", "", "x" * 2000, "/clear", "Hi", "/exit", "Hi", encoding="utf-16")
    assert (output, "maximum context length" in errors) == (once * 2, True)
    assert replies("Hi", "Hi")[0] != once * 2


def test_bench_reports_each_row(tiny):
    _, output, _ = headrace(
        "bench", tiny("qwen2"), "--input-len", "40", "--output-len", "4", "--repeats", "1", "--json"
    )
    rates = json.loads(output)["tokens_per_second"]
    assert list(rates) == ["prefill 40", "decode, 1 stream", "decode, 16 streams"]
    assert min(rates.values()) > 0


def test_a_profile_accounts_for_each_step(tiny):
    flags = "bench", tiny("qwen2"), "--input-len", "40", "--output-len", "4", "--profile"
    profiles = json.loads(headrace(*flags, "--json")[1])["profiles"]
    assert list(profiles) == ["prefill 40", "decode, 1 stream", "decode, 16 streams"]
    for ops in profiles.values():
        assert {"attention", "MLP in", "head", "Python"} <= ops.keys()
        assert sum(op["share"] for name, op in ops.items() if name != "all") == pytest.approx(1)
    assert headrace(*flags)[1].count("of limit") == 3
    status, _, errors = headrace(*flags, "--backend", "reference")
    assert (status, "--profile needs the cpu back end" in errors) == (1, True)


@pytest.mark.parametrize(
    ("flags", "message"), [([], "empty"), (["-p", "a", "--top-p", "7"], "top_p"), (["-p", "a", "-q", "int3"], "int3")]
)
def test_errors_are_one_line(tiny, flags, message):
    status, output, errors = headrace("generate", tiny("qwen2"), *flags)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert message in errors


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_defaults(tiny, qwen, tmp_path, encoding):
    lines = [f"model: {tiny('qwen2')}", "", "max_tokens: 3", "temperature: 0", "ignore-eos: true", "stop: [zz, 7]"]
    lines += ["max-model-len: 1K", "hf-overrides:", "  rms_norm_eps: 1.0e-6", "seed:"]
    (config := tmp_path / "flags é.yaml").write_text("\r\n".join(lines), encoding, newline="")
    status, output, _ = headrace("generate", "--config", config, "-p", "a", "--max-tokens", "5")
    assert (status, output) == (0, complete(qwen, "a", max_tokens=5, ignore_eos=True, stop=["zz", "7"]).text + "\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [("prot: 1", "'prot'"), ("- port", "a line such as"), ("a: [", "YAML"), ("a: &a [*a]", "YAML"), ("port: x", "'x'")],
)
def test_a_bad_config_file_is_explained(tmp_path, text, message):
    (tmp_path / "flags.yaml").write_text(text)
    status, _, errors = headrace("serve", "--config", tmp_path / "flags.yaml")
    assert (status, message in errors) == (2, True)


def serve_flags(path, text):
    path.write_text(text)
    return typer.main.get_command(app).commands["serve"].make_context("serve", ["--config", str(path)]).params


def test_a_config_file_s_values_are_read_as_typed(tmp_path):
    text = "api-key: [0123, no]\nserved-model-name: 1.10\nrevision: 12e3\nenable-lora: yes\nhf-overrides: {a: 1.5}"
    flags = serve_flags(tmp_path / "flags.yaml", text)
    assert (list(flags["api_key"]), list(flags["served_model_name"])) == (["0123", "no"], ["1.10"])
    assert (flags["revision"], flags["enable_lora"], flags["hf_overrides"]) == ("12e3", True, '{"a": 1.5}')


def test_a_config_file_as_people_write_it(tmp_path):
    path = tmp_path / "flags.yaml"
    flags = serve_flags(path, "```yaml\n--port: 1\nno-enable-prefix-caching: True\n```\n")
    assert (flags["port"], flags["enable_prefix_caching"]) == (1, False)
    with pytest.raises(typer.BadParameter, match="'api-key' twice"):
        serve_flags(path, "api-key: a\napi_key: b")
    with pytest.raises(typer.BadParameter, match="no-break spaces"):
        serve_flags(path, "port:\u00a01\nseed: 1")


@pytest.mark.parametrize(
    "rest", ["", " []", " [~]", " #s3cret", " !s3cret", " *s3cret", ' "s3cret', " s3cret: x", "s3cret:"]
)
def test_a_blank_or_broken_key_is_refused_and_never_printed(tmp_path, rest):
    with pytest.raises(typer.BadParameter, match=r"blank|line 2|not a flag") as refusal:
        serve_flags(tmp_path / "flags.yaml", f"port: 1\napi-key:{rest}\n")
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "hint"), [(["--max-tokens", 3], "3 tokens. Raise"), (["--kv-cache-tokens", 32], "cache")]
)
def test_generate_says_that_its_text_was_cut(tiny, flags, hint):
    status, output, errors = headrace("generate", tiny("qwen2"), "-p", "a", "--ignore-eos", *flags)
    assert (status, "was cut" in output) == (0, False)
    assert hint in errors.partition("The text was cut after")[2]


def test_counts_have_units():
    assert list(map(count, ["-1", "32k", "32K", "25.6k", "1m", "1M"])) == [-1, 32000, 32768, 25600, 10**6, 2**20]
    assert list(map(count, ["2g", "1.5G"])) == [2 * 10**9, 3 * 2**29]


def test_a_hub_model_downloads_and_then_works_offline(hub, qwen, tmp_path):
    command = ["generate", "ours/tiny", "-p", "a", *GREEDY, "--revision", "v1", "--download-dir", tmp_path]
    expected = (0, complete(qwen, "a", max_tokens=12).text + "\n")
    assert headrace(*command, env=hub)[:2] == expected
    assert list(tmp_path.rglob("model.safetensors"))
    assert headrace(*command, env=hub | {"HF_HUB_OFFLINE": "1"})[:2] == expected


@pytest.mark.parametrize(
    ("arguments", "offline", "message"),
    [
        (["ours/gated"], "0", "gated. Ask for access"),
        (["ours/absent"], "0", "unknown"),
        (["ours/tiny", "--revision", "v9"], "0", "no revision 'v9'"),
        (["not a name"], "0", "neither a folder nor a hub name"),
        (["ours/tiny"], "1", "cannot be reached"),
    ],
)
def test_hub_errors(hub, tmp_path, arguments, offline, message):
    env = hub | {"HF_HUB_OFFLINE": offline}
    status, _, errors = headrace("generate", *arguments, "-p", "a", "--download-dir", tmp_path, env=env)
    assert status == 1
    assert message in errors
