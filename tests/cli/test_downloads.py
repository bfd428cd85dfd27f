"""`headrace pull`, `list` and `rm`, on a cache of their own and a mock hub."""

import json
import shutil
from collections import namedtuple

import pytest
from huggingface_hub import constants, scan_cache_dir
from support.gguf_files import write_gguf
from support.hub import Hub, point_at
from support.terminal import Terminal
from typer.testing import CliRunner

from headrace import LLM, ModelError
from headrace.cli import download_progress
from headrace.cli.main import app
from headrace.core import resources
from headrace.core.options import EngineOptions
from headrace.loading.pull import pull
from headrace.weights import download

NAME, WEIGHTS = "ours/tiny", "model.safetensors"
WORKING_BYTES = 128 << 20


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(qwen_copy, cache, monkeypatch):
    (qwen_copy / "model.onnx").write_text("never needed")
    with Hub(qwen_copy) as running:
        point_at(monkeypatch, running.url)
        yield running


@pytest.fixture(scope="module")
def gguf(tiny, tmp_path_factory):
    return write_gguf(tiny("qwen2"), tmp_path_factory.mktemp("gguf"))[0]


@pytest.fixture
def types(hub, gguf, tmp_path):
    """The hub has two GGUF files of one model."""
    (folder := tmp_path / "types").mkdir()
    (folder / "tiny-Q8_0.gguf").write_bytes(gguf.read_bytes())
    (folder / "tiny-Q4_K_M.gguf").write_bytes(gguf.read_bytes() + bytes(32))
    hub.folder = folder
    return hub


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def listed():
    return {model["name"]: model for model in json.loads(run("list", "--json").stdout)}


def bytes_in(cache):
    return sum(path.stat().st_size for path in cache.glob("*/blobs/*"))


def begin_pull(hub):
    def interrupt(progress):
        if progress.filename == WEIGHTS and progress.completed:
            raise KeyboardInterrupt

    hub.cut_after = [70_000]
    with pytest.raises(KeyboardInterrupt):
        pull(EngineOptions(model=NAME), interrupt)


def test_a_pulled_model_is_listed_runs_offline_and_is_removed(hub, cache, monkeypatch):
    monkeypatch.setattr(download_progress, "_MIN_BYTES", 10**5)
    assert "No model is on this machine" in run("list").stderr
    pulled, size = run("pull", NAME), resources.format_bytes(bytes_in(cache))
    assert pulled.stdout == f"{NAME} is downloaded: {size}.\n"
    assert f"{WEIGHTS}: 100%" in pulled.stderr
    assert "model.onnx" not in hub.downloads
    assert run("list").stdout.splitlines()[1].split()[:6] == [NAME, *size.split(), "F32", "generate", "hub"]
    assert not scan_cache_dir(cache).warnings
    hub.downloads.clear()
    run("pull", f"https://huggingface.co/{NAME}")
    assert hub.downloads == []

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with LLM(NAME, num_threads=1, kv_cache_tokens=64) as llm:
        assert llm.generate("a", use_tqdm=False)[0].outputs[0].token_ids
    planned = run("rm", NAME, "--dry-run").stdout
    assert f"frees {size}:" in planned
    assert f"{NAME}/{WEIGHTS}" in planned
    assert NAME in listed()
    assert run("rm", NAME).stdout.startswith(planned)
    assert not list(cache.glob("models--*"))


@pytest.mark.parametrize("resume", [lambda: run("pull", NAME), lambda: LLM(NAME, num_threads=1).close()])
def test_an_interrupted_pull_is_resumed(hub, cache, resume):
    begin_pull(hub)
    kept = download.count_bytes(download.partial_files(cache / "models--ours--tiny"))
    assert "unfinished" in run("list").stdout
    resume()
    assert hub.resumed_at == [kept]
    assert next(cache.rglob(WEIGHTS)).read_bytes() == (hub.folder / WEIGHTS).read_bytes()
    assert (listed()[NAME]["problem"], list(cache.rglob("*.incomplete"))) == ("", [])


def test_a_broken_connection_is_resumed_at_once(hub):
    hub.cut_after = [70_000]
    run("pull", NAME)
    assert (hub.resumed_at, listed()[NAME]["problem"]) == ([70_000], "")


def test_a_damaged_part_is_thrown_away_and_an_unfinished_one_can_be_removed(hub, cache):
    begin_pull(hub)
    next(cache.rglob("*.incomplete")).write_bytes(b"other")
    with pytest.raises(ModelError, match="arrived damaged"):
        run("pull", NAME)
    begin_pull(hub)
    assert f"{WEIGHTS} (unfinished)" in run("rm", NAME).stdout
    assert not list(cache.glob("models--*"))


@pytest.mark.parametrize(("room", "choice"), [(120_000, "-q int8"), (70_000, "-q int4"), (1000, "a smaller model")])
def test_a_checkpoint_that_will_not_fit_is_not_downloaded(hub, monkeypatch, room, choice):
    for name in ("total_memory", "available_memory"):
        monkeypatch.setattr(resources, name, lambda: WORKING_BYTES + room)
    for attempt in (lambda: run("pull", NAME), lambda: LLM(NAME)):
        with pytest.raises(ModelError, match=f"were not downloaded.*{choice}"):
            attempt()
    assert (WEIGHTS in hub.downloads, "unfinished" in run("list").stdout) == (False, True)
    run("pull", NAME, *choice.split() if choice[0] == "-" else ["--skip-memory-check"])
    assert WEIGHTS in hub.downloads


def test_a_gguf_file_that_will_not_fit_has_a_smaller_choice(types):
    types.sizes = {"tiny-Q8_0.gguf": 10**15, "other-Q2_K.gguf": 10**6}
    with pytest.raises(ModelError, match=f"were not downloaded. {NAME}:Q4_K_M would fit"):
        run("pull", f"{NAME}:Q8_0")
    assert types.downloads == []


def test_a_full_disk_is_told_before_the_download(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(50_000))
    with pytest.raises(ModelError, match="whose disk has 50 kB free"):
        run("pull", NAME)
    assert WEIGHTS not in hub.downloads


def test_a_new_commit_needs_no_room_for_the_files_that_it_keeps(hub, cache, monkeypatch):
    run("pull", NAME)
    hub.commit, hub.downloads, num_bytes = "b" * 40, [], bytes_in(cache)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(50_000))
    run("pull", NAME)
    assert (hub.downloads, listed()[NAME]["num_bytes"]) == ([], num_bytes)
    run("rm", NAME)
    assert not list(cache.glob("models--*"))


def test_rm_takes_one_type_and_leaves_what_the_other_needs(types, cache):
    run("pull", f"{NAME}:Q8_0", f"hf.co/{NAME}")  # which, as in Ollama, is Q4_K_M
    (snapshot,) = cache.glob("*/snapshots/*")
    (snapshot / "mmproj-F16.gguf").write_bytes(b"shared")
    assert listed().keys() == {f"{NAME}:Q8_0", f"{NAME}:Q4_K_M"}
    for names, message in (([NAME], "may mean"), ([f"{NAME}:Q8_0", f"{NAME}:Q4_K_N"], "Did you mean")):
        with pytest.raises(ModelError, match=message):
            run("rm", *names)
    assert "mmproj" in run("rm", f"{NAME}:Q8_0", f"{NAME}:q4_k_m", "--dry-run").stdout
    assert "mmproj" not in run("rm", f"{NAME}:Q8_0").stdout
    assert {path.name for path in snapshot.iterdir()} == {"tiny-Q4_K_M.gguf", "mmproj-F16.gguf"}
    assert bytes_in(cache) == (types.folder / "tiny-Q4_K_M.gguf").stat().st_size
    assert not listed()[f"{NAME}:Q4_K_M"]["problem"]


def test_rm_touches_nothing_else(hub, cache, tmp_path):
    run("pull", NAME, "ours/tiny-2")
    folder, mine = cache / "models--ours--tiny", tmp_path / "mine.txt"
    mine.write_text("mine")
    (next(folder.glob("snapshots/*")) / "link.txt").symlink_to(mine)
    (folder / "notes.txt").write_text("mine")
    (dataset := cache / "datasets--ours--tiny" / "snapshots").mkdir(parents=True)
    for name in ("ours", "ours/tin", "", "..", "*", str(hub.folder), str(folder)):
        with pytest.raises(ModelError, match="No model named"):
            run("rm", name)
    run("rm", NAME)
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
    assert (mine.exists(), dataset.exists(), listed()["ours/tiny-2"]["problem"]) == (True, True, "")


@pytest.mark.parametrize("link", ["snapshot", "blob", "ollama"])
def test_rm_breaks_no_link_of_another_model(hub, cache, tmp_path, monkeypatch, link):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    run("pull", NAME, "ours/copy")
    ours, theirs = (next(cache.glob(f"*{name}/snapshots/*/{WEIGHTS}")) for name in ("tiny", "copy"))
    path = {"snapshot": theirs, "blob": theirs.resolve(), "ollama": tmp_path / "blobs" / "sha256-0"}[link]
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(ours.resolve())
    with pytest.raises(ModelError, match="is a link that leads to"):
        run("rm", NAME)
    assert path.exists()
    run("rm", "ours/copy")
    assert not listed()[NAME]["problem"]


@pytest.mark.parametrize("pattern", ["*/blobs", "*/snapshots/*"])
def test_rm_does_not_follow_a_link_to_a_folder(hub, cache, tmp_path, pattern):
    run("pull", NAME)
    mine = shutil.copytree(folder := next(cache.glob(pattern)), tmp_path / "mine")
    shutil.rmtree(folder)
    folder.symlink_to(mine)
    (mine / "notes.txt").write_text("mine")
    before = sorted(mine.iterdir())
    with pytest.raises(ModelError, match="leads out of the cache"):
        run("rm", NAME)
    assert sorted(mine.iterdir()) == before


def test_models_that_cannot_run_and_damaged_folders_are_named(hub, cache):
    run("pull", NAME, "ours/broken")
    next(cache.glob("*tiny/snapshots/*/config.json")).write_text('{"model_type": "t5\\u001b[2J"}')
    next(cache.glob(f"*broken/snapshots/*/{WEIGHTS}")).resolve().unlink()
    shown = run("list", "--verbose")
    assert all(word in shown.stdout for word in (NAME, "cannot run", "t5"))
    assert "\x1b" not in shown.stdout
    assert "models--ours--broken is left out" in shown.stderr
    with pytest.raises(ModelError, match="delete that folder"):
        run("rm", "ours/broken")
    run("pull", "ours/broken")
    assert not listed()["ours/broken"]["problem"]


def test_rm_asks_at_a_terminal(hub, cache):
    run("pull", NAME)
    with Terminal("rm", NAME, "--download-dir", cache) as terminal:
        assert WEIGHTS in terminal.until("[y/N]")
        terminal.press("\r")
        terminal.until("Nothing has been removed")
    assert NAME in listed()
