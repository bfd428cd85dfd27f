"""Files as people save them, and folders and networks as they find them."""

import json
import os
import shutil
import subprocess

import huggingface_hub
import pytest
from support.adapters import write_adapter
from support.checkpoints import copy_checkpoint, write_tiny
from support.commands import command_line, headrace
from support.gguf_files import write_gguf
from support.hub import Hub, dead_endpoint, point_at
from support.scoring import PROSE, complete, our_logprobs

from headrace import LLM, LoRARequest, ModelError, OptionError, SamplingParams
from headrace.quantizer.calibration import sample_sequences
from headrace.weights import hub as hub_module

HI = [{"role": "user", "content": "Hi"}]
TEMPLATE = "{% for m in messages %}\n{{ m.content }}é\n{% endfor %}\n"
GREEDY = ["-p", "a", "--temperature", "0", "--max-tokens", "8"]
FORMS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "no final newline": lambda text: text.rstrip("\n").encode(),
}


def score(model, **options):
    return our_logprobs(LLM(model, **options), [1, 2, 3, 4]).tolist()


@pytest.fixture(scope="module")
def complete_folder(tmp_path_factory):
    """Shards, a template, sampling defaults and an adapter."""
    folder = write_tiny(tmp_path_factory.mktemp("whole"), "qwen2", shard_size="100KB")
    write_adapter(folder, folder / "adapter")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "other.jinja").write_text(TEMPLATE + "!\n")
    (folder / "generation_config.json").write_text('{"top_k": 1}')
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_a_checkpoint_reads_alike_however_it_was_saved(complete_folder, tmp_path, form):
    def replies(folder):
        adapter = LoRARequest("a", 1, folder / "adapter")
        llms = LLM(folder, enable_lora=True), LLM(folder, enable_lora=True, chat_template=str(folder / "other.jinja"))
        results = [llm.chat(HI, SamplingParams(temperature=0, logprobs=0), lora_request=adapter)[0] for llm in llms]
        return [(result.prompt, result.outputs) for result in results], llms[0].chat(HI)[0].outputs

    folder = copy_checkpoint(complete_folder, tmp_path / "my modèle")
    for path in folder.rglob("*.json"):
        path.write_bytes(FORMS[form](f"\n\n{path.read_text()}\n\n"))
    for path in folder.glob("*.jinja"):
        path.write_bytes(FORMS[form](path.read_text()))
    assert replies(folder) == replies(complete_folder)
    assert [prompt for prompt, _ in replies(folder)[0]] == ["Hié\n", "Hié\n!"]


@pytest.mark.parametrize("form", FORMS)
def test_calibration_reads_alike_however_it_was_saved(qwen, tmp_path, form):
    def sample(name, data):
        (tmp_path / name).write_bytes(data)
        return sample_sequences(tmp_path / name, qwen.get_tokenizer(), 600, 128, 0)

    rows, text = [{"text": PROSE}, {"text": "é" + PROSE[9:]}], f"{PROSE}\né{PROSE}\n"
    lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
    assert sample("a é.txt", FORMS[form](text)) == sample("b.txt", text.encode())
    expected = sample("c.jsonl", "".join(lines).encode())
    assert sample("d.jsonl", FORMS[form]("\n".join(["", *lines]))) == expected
    assert sample("e.json", FORMS[form](json.dumps(rows, indent=2))) == expected


def test_quality_reads_alike_however_its_text_was_saved(qwen_copy, tmp_path):
    def report(data):
        (tmp_path / "a téxt").write_bytes(data)
        return headrace("quality", qwen_copy, "--text", tmp_path / "a téxt", "--json")

    text = "A wheel\nturns, é.\n"
    assert report(FORMS["utf-16"](f"\n{text}\n"))[:2] == (0, report(text.encode())[1])
    status, _, message = report(text.encode("cp1252"))
    assert (status, "not Unicode text (see byte 15). Save it as UTF-8" in message) == (1, True)


@pytest.mark.parametrize(("filename", "error"), [("chat_template.jinja", ModelError), ("t.jinja", OptionError)])
def test_blank_lines_in_a_template_file_are_pointed_out(qwen_copy, caplog, filename, error):
    def prompt(source):
        (qwen_copy / filename).write_text(source)
        caplog.clear()
        llm = LLM(qwen_copy, chat_template=str(qwen_copy / filename) if error is OptionError else None)
        return llm.chat(HI)[0].prompt, "ends in blank lines" in caplog.text

    assert prompt(TEMPLATE + "\n") == prompt(TEMPLATE.removesuffix("%}\n") + "-%}\n\n \n") == ("Hié\n", False)
    assert prompt(TEMPLATE + "\n\n") == ("Hié\n\n", True)
    with pytest.raises(error, match=f"{filename} is empty"):
        prompt("\n")


@pytest.mark.parametrize("filename", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize(
    ("make", "message"),
    [(os.mkfifo, "not a plain file"), (os.mkdir, "not a plain file"), (lambda path: path.symlink_to("gone"), "a link")],
)
def test_what_is_not_a_file_is_not_read(qwen_copy, filename, make, message):
    (qwen_copy / filename).unlink()
    make(qwen_copy / filename)
    with pytest.raises(ModelError, match=f"{filename} is {message}"):
        LLM(qwen_copy)


@pytest.mark.parametrize("shard", ["../a.safetensors", "b/../../a.safetensors", "ABSOLUTE", "..\\a.safetensors", "a\0"])
def test_an_index_cannot_name_a_file_outside(qwen_copy, hub, tmp_path, shard):
    outside = (qwen_copy / "model.safetensors").rename(tmp_path / "a.safetensors")
    index = {"weight_map": {"a": shard.replace("ABSOLUTE", str(outside))}}
    (qwen_copy / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in (qwen_copy, "ours/tiny"):
        with pytest.raises(ModelError, match="outside it"):
            LLM(name, download_dir=tmp_path / "cache")


@pytest.fixture
def hub(qwen_copy, monkeypatch):
    with Hub(qwen_copy) as server:
        point_at(monkeypatch, server.url)
        yield server


@pytest.fixture
def cache(hub, tmp_path):
    """It holds ours/tiny, as links."""
    LLM("ours/tiny", download_dir=tmp_path / "hub caché")
    assert next((tmp_path / "hub caché").rglob("model.safetensors")).is_symlink()
    return tmp_path / "hub caché"


def test_a_hub_repository_of_gguf_files(tiny, hub, tmp_path, monkeypatch):
    hub.folder = tmp_path / "repository"
    hub.folder.mkdir()
    first, _ = write_gguf(tiny("qwen2"), tmp_path / "big", parts=2, stem="a.q4_k_m-imatrix")
    shutil.copytree(first.parent, hub.folder / "big")
    for other in ("a-Q4_K_S.gguf", "a.imatrix.gguf"):
        (hub.folder / other).write_text("not read")
    names, options = ("ours/a:Q4_K_M", f"ours/a/big/{first.name}"), {"download_dir": tmp_path / "cache"}
    assert [score(name, **options) for name in names] == [score(first)] * 2
    with pytest.raises(ModelError, match="outside it"):
        LLM(f"ours/a/../../{first.name}", **options)
    with dead_endpoint(accepts=False) as url:
        point_at(monkeypatch, url)
        assert [score(name, **options) for name in names] == [score(first)] * 2


def test_a_cached_model_costs_one_request_and_follows_a_new_commit(hub, cache, tiny):
    hub.requests.clear()
    assert (score("ours/tiny", download_dir=cache), len(hub.requests)) == (score(tiny("qwen2")), 1)
    hub.folder, hub.commit = tiny("llama"), "b" * 40
    assert score("ours/tiny", download_dir=cache) == score(tiny("llama"))


@pytest.mark.parametrize("accepts", [False, True], ids=["closed", "silent"])
def test_a_cached_model_loads_without_the_network(cache, tiny, monkeypatch, accepts):
    shutil.rmtree(cache / "models--ours--tiny" / ".no_exist")  # as if another program had filled the cache
    monkeypatch.setattr(hub_module, "_PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("It would wait again."))
    with dead_endpoint(accepts=accepts) as url:
        point_at(monkeypatch, url)
        assert score("ours/tiny", download_dir=cache) == score(tiny("qwen2"))
        with pytest.raises(ModelError, match=r"cannot be reached, and config\.json of ours/other is not in"):
            LLM("ours/other", download_dir=cache)


@pytest.mark.parametrize("status", [429, 503])
def test_a_cached_model_loads_while_the_hub_fails(hub, cache, tiny, status):
    hub.status = status
    hub.requests.clear()
    assert (score("ours/tiny", download_dir=cache), len(hub.requests)) == (score(tiny("qwen2")), 1)


READ_ONLY = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"'
FULL = 'mount -t tmpfs -o size=32k none "$0"'


def run_with_mount(mount, folder, *arguments):
    """The command's status, output and notices, and what it has left in `folder`."""
    folder.mkdir(exist_ok=True)
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*private, mount, folder], capture_output=True).returncode:
        pytest.skip("this user cannot make a private mount")
    script = f'{mount} && "$@"; status=$?; ls -A "$0" > "$0.left"; exit $status'
    result = subprocess.run([*private, script, folder, *command_line(*arguments)], capture_output=True, text=True)
    assert "Traceback" not in result.stderr, result.stderr
    return result.returncode, result.stdout, result.stderr, folder.with_name(f"{folder.name}.left").read_text()


MOUNTS = pytest.mark.parametrize(
    ("mount", "reason"), [(READ_ONLY, "Read-only file system"), (FULL, "No space left")], ids=["read-only", "full"]
)


@MOUNTS
def test_a_weight_cache_that_cannot_be_written_only_warns(tiny, tmp_path, mount, reason):
    flags = ["-q", "int8", "--weight-cache-dir", folder := tmp_path / "a caché"]
    status, text, notices, left = run_with_mount(mount, folder, "generate", tiny("qwen2"), *GREEDY, *flags)
    expected = complete(LLM(tiny("qwen2"), quantization="int8"), "a", max_tokens=8).text + "\n"
    assert (status, text, reason in notices, left) == (0, expected, True, "")


@MOUNTS
def test_a_hub_cache_that_cannot_be_written_is_explained(hub, tmp_path, mount, reason):
    flags = ["--download-dir", folder := tmp_path / "a caché"]
    status, _, notices, _ = run_with_mount(mount, folder, "generate", "ours/tiny", *GREEDY, *flags)
    assert (status, reason in notices, "set another download_dir" in notices) == (1, True, True)


def test_a_read_only_hub_cache_serves_what_it_has(cache, qwen):
    result = run_with_mount(READ_ONLY, cache, "generate", "ours/tiny", *GREEDY, "--download-dir", cache)
    assert result[:2] == (0, complete(qwen, "a", max_tokens=8).text + "\n")


@MOUNTS
def test_quantize_explains_a_destination_that_cannot_be_written(tiny, tmp_path, mount, reason):
    folder = tmp_path / "a dísk"
    status, _, notices, left = run_with_mount(mount, folder, "quantize", tiny("qwen2"), folder / "out")
    assert (status, reason in notices, "another folder" in notices, left) == (1, True, True, "")
