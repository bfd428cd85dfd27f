"""`run-batch` goes on from a journal: one of its own, or one of version 1.

The journals in journals/ were written by commit 4b6e257, with the model and the flags below, under a limit on the size
of files that stopped it in the middle of a row. Only that commit can write them again. Once the numerics revision is
above 2, all such rows are stale, and batch/migration.py can go together with its tests.
"""

import json
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import pinned, seeded
from support.commands import headrace

from headrace import OptionError
from headrace.core.options import EngineOptions
from headrace.loading.prepare import _NUMERICS_REVISION
from headrace.server.batch.journal import Journal, Length
from headrace.server.batch.lengths import still_holds
from headrace.server.batch.media_keys import MEDIA_OPTIONS
from headrace.server.batch.row_keys import RESULT_OPTIONS

JOURNALS = Path(__file__).with_name("journals")
FLAGS = {
    "requests": [
        *("--served-model-name", "tiny", "--max-logprobs", 5, "--default-chat-template-kwargs", '{"a": "é"}'),
        *("--enable-lora", "--lora-modules", "tuned=adapter", "--max-tokens", 8, "--top-p", 0.9),
    ],
    "prompts": ["--chat", "--seed", 1, "--max-tokens", 400, "--ignore-eos", "--stop", "never", "--temperature", 1.1],
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, so that the model and its adapter have the same names in every run."""
    write_model(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write_model(folder):
    tensors = seeded.tensors_of(pinned.QWEN3)
    seeded.write_tokenizer(seeded.write_checkpoint(folder / "model", pinned.QWEN3, tensors))
    (folder / "model/generation_config.json").write_text('{"top_k": 40, "temperature": 0.7}')
    seeded.write_lora(folder / "adapter", tensors)


def old_journal(name, without=()):
    """Puts it and its input in the working directory. Returns its whole rows by their ids, but for the errors."""
    shutil.copy(JOURNALS / f"{name}.txt", "in")
    *records, torn = (JOURNALS / f"{name}.journal").read_bytes().split(b"\n")
    records = [record for record in records if json.loads(record[33:])["custom_id"] not in without]
    Path("out.partial").write_bytes(b"\n".join([*records, torn]))
    return by_id(record[33:] for record in records if record.endswith(b'"error":null}'))


def by_id(rows):
    return {json.loads(row)["custom_id"]: row for row in rows}


def run(*flags, model="model"):
    status, _, log = headrace("run-batch", model, "-i", "in", "-o", "out", "--num-threads", 1, *flags)
    assert status == 0, log
    assert not Path("out.partial").exists()
    return by_id(Path("out").read_bytes().splitlines()), log


def run_without_publishing(*flags):
    """Leaves a journal with every row."""
    program = (
        "import sys; from headrace.cli.main import main; from headrace.server.batch import runner; "
        "runner.replace_file = lambda *_: sys.exit(9); main()"
    )
    arguments = map(str, ["run-batch", "model", "-i", "in", "-o", "out", "--num-threads", 1, *flags])
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, timeout=120)
    assert result.returncode == 9, result.stderr
    return Path("out.partial").read_bytes()


def rows_in(journal):
    return [record.split(b" ", 2)[2] for record in journal.splitlines()[1:]]


def reused(journal, new):
    """The names in the output of the rows whose random ids the journal has."""
    return {name for name, row in new.items() if json.loads(row)["id"].encode() in journal}


def write_requests(**bodies):
    lines = (json.dumps({"custom_id": name, "url": "/v1/completions", "body": body}) for name, body in bodies.items())
    Path("in").write_text("\n".join(lines))


def kept(old, new):
    """A row has a random id, so one that ran again differs."""
    return {name for name in old if old[name] == new[name]}


def replace_in_input(old, new):
    text = Path("in").read_text(encoding="utf-8")
    assert old in text
    Path("in").write_text(text.replace(old, new), encoding="utf-8")


def test_a_version_1_journal_resumes(folder):
    old = old_journal("requests")
    new, log = run(*FLAGS["requests"])
    assert kept(old, new) == {"scored", "sampled", "chat", "responses", "messages", "tokens", "adapted", "short"}
    assert list(new) == [json.loads(line)["custom_id"] for line in Path("in").read_bytes().splitlines()]
    assert [name for name, row in new.items() if json.loads(row)["error"]] == ["bad"]
    assert ("Keeping 8 finished rows" in log, "running 3 of the 11 lines" in log) == (True, True)


def test_rows_without_logprobs_prove_the_model_if_they_are_long(folder):
    old = old_journal("prompts")
    new, _ = run(*FLAGS["prompts"], model="model/")
    assert (kept(old, new), len(new)) == ({"line-1", "line-2", "line-4", "line-5"}, 6)


def test_a_changed_line_runs_again_and_the_rest_stay(folder):
    old = old_journal("requests")
    replace_in_input("Tell a tale", "Tell another")
    assert kept(old, run(*FLAGS["requests"])[0]) == old.keys() - {"chat"}


@pytest.mark.parametrize("flags", [["--kv-cache-dtype", "float32"], ["--top-p", 0.8]], ids=["precision", "flag"])
def test_no_old_row_is_kept_under_another_setting(folder, flags):
    old = old_journal("requests")
    new, log = run(*FLAGS["requests"], *flags)
    assert (kept(old, new), "8 finished rows no longer hold" in log) == (set(), True)


def test_no_old_row_is_kept_under_an_option_that_is_newer_than_it(folder):
    """Only logprobs would show this one, and the rows that could prove the model have none."""
    old = old_journal("prompts")
    assert kept(old, run(*FLAGS["prompts"], "--logprobs-mode", "raw_logits")[0]) == set()


@pytest.mark.parametrize(
    ("without", "expected"),
    [(["scored"], {"short"}), (["scored", "sampled", "chat", "adapted", "short"], set())],
    ids=["two greedy tokens", "no fingerprint"],
)
def test_rows_that_cannot_be_proven_run_again(folder, without, expected):
    old = old_journal("requests", without)
    assert kept(old, run(*FLAGS["requests"])[0]) == expected


def test_an_old_journal_outlasts_an_unfinished_run_with_the_wrong_model(folder):
    old = old_journal("requests")
    whole_rows = Path("out.partial").read_bytes().rpartition(b"\n")[0]
    journal = run_without_publishing(*FLAGS["requests"], "--dtype", "bfloat16")
    assert journal.startswith(whole_rows + b'\n{"journal_version":2}\n')
    assert kept(old, run(*FLAGS["requests"])[0]) == old.keys()


def test_a_new_journal_keeps_just_the_rows_that_still_hold(folder):
    shutil.copy(JOURNALS / "requests.txt", "in")
    replace_in_input('"custom_id": "tokens"', '"custom_id": "sampled"')
    journal = run_without_publishing(*FLAGS["requests"])
    assert journal.startswith(b'{"journal_version":2}\n')
    old = rows_in(journal)
    replace_in_input(
        '"custom_id": "sampled", "url": "/v1/completions"', '"custom_id": "renamed", "url": "/v1/completions"'
    )
    new, _ = run(*FLAGS["requests"], "--max-num-seqs", 3, "--kv-cache-tokens", 600, "--lora-dtype", "auto")
    assert {name for name, row in new.items() if row not in old} == {"renamed", "sampled", "bad"}  # errors run again
    assert json.loads(new["sampled"])["error"] is None  # its line is unchanged, but its id is no longer taken


def test_rows_outlast_a_removed_line_and_another_spelling_of_the_path(folder):
    Path("in").write_text("a\nb\nc\nc\nd\n")
    journal = run_without_publishing("--max-tokens", 4)
    Path("in").write_text("b\nc\nc\nnew\nd\n")
    new, log = run("--max-tokens", 4, model=f"{folder}/model/")
    assert list(new) == [f"line-{number}" for number in range(1, 6)]
    assert reused(journal, new) == new.keys() - {"line-4"}
    assert len({json.loads(row)["id"] for row in new.values()}) == 5
    assert "Keeping 4 finished rows" in log
    assert ("running 1 of the 5 lines" in log, "1 finished rows no longer hold" in log) == (True, True)


def test_a_moved_line_runs_again_only_if_its_seed_came_from_its_number(folder):
    bodies = {
        "seeded by the flag": {"prompt": "a", "model": "model"},
        "seeded": {"prompt": "a", "model": "model", "seed": 5},
        "greedy": {"prompt": "a", "model": "model", "temperature": 0},
    }
    write_requests(removed={"prompt": "a"}, **bodies)
    journal = run_without_publishing("--seed", 1, "--max-tokens", 4)
    write_requests(**bodies)
    new, _ = run("--seed", 1, "--max-tokens", 4, model="model/")
    assert (reused(journal, new), json.loads(new["seeded by the flag"])["error"]) == ({"seeded", "greedy"}, None)


@pytest.mark.parametrize("change", ["tokenizer", "tokenizer's file", "end tokens", "one byte of a weight"])
def test_rows_of_another_model_run_again(folder, change):
    Path("in").write_text("A\nB\n")
    shutil.copytree("model", "other")
    flags = ["--max-tokens", 4, *(["--tokenizer", "other"] if change == "tokenizer's file" else [])]
    journal = run_without_publishing(*flags)
    if change == "end tokens":
        Path("model/generation_config.json").write_text('{"top_k": 40, "temperature": 0.7, "eos_token_id": 7}')
    elif change == "one byte of a weight":
        data = bytearray(Path("model/model.safetensors").read_bytes())
        data[len(data) // 4 * 2] ^= 1
        Path("model/model.safetensors").write_bytes(data)
    else:
        settings = json.loads(Path("other/tokenizer.json").read_text())
        Path("other/tokenizer.json").write_text(json.dumps(settings | {"normalizer": {"type": "Lowercase"}}))
        flags += ["--tokenizer", "other"]
    new, log = run(*flags)
    assert (reused(journal, new), "2 finished rows no longer hold" in log) == (set(), True)


@pytest.mark.parametrize(("before", "after"), [(64, 128), (128, 64)])
def test_another_size_of_cache_runs_just_the_rows_that_it_changes(folder, before, after):
    endless = {"ignore_eos": True, "temperature": 0}
    write_requests(
        short=endless | {"prompt": [5], "max_tokens": 10},
        long=endless | {"prompt": [5], "max_tokens": 100},
        truncated=endless | {"prompt": [5] * 200, "max_tokens": 10, "truncate_prompt_tokens": -1},
        large=endless | {"prompt": [5] * 100, "max_tokens": 1},
    )
    journal = run_without_publishing("--kv-cache-tokens", before)
    new, _ = run("--kv-cache-tokens", after)
    assert reused(journal, new) == {"short"}
    assert (json.loads(new["large"])["error"] is None) == (after > 100)


@pytest.mark.parametrize(
    ("length", "cache_tokens", "holds"),
    [(Length(40), 64, True), (Length(100), 64, True), (Length(64, True), 64, True), (Length(64, True), 80, False)],
)
def test_free_memory_costs_only_the_rows_that_it_had_cut(length, cache_tokens, holds):
    model = SimpleNamespace(options=EngineOptions(model="model"))
    service = SimpleNamespace(inputs=SimpleNamespace(model=model, max_model_len=512, max_length=cache_tokens))
    assert still_holds(service, length) == holds


def test_rows_after_a_damaged_one_are_kept(tmp_path):
    keys = [b"%032d" % number for number in range(3)]
    with Journal(path := tmp_path / "out.partial") as journal:
        for key in keys:
            journal.append(key, {"error": None}, Length(5, is_cut=True))
    path.write_bytes(path.read_bytes().replace(keys[1] + b' 5+ {"e', keys[1] + b" 5+ {\0\0"))
    with Journal(path) as journal:
        assert list(map(journal.length_of_result, keys)) == [Length(5, True), None, Length(5, True)]


def test_keys_stay_as_they_are_while_the_numerics_do(folder):
    """Any other key would orphan the journals that users have."""
    Path("in").write_text("a")
    record = run_without_publishing(*FLAGS["requests"]).splitlines()[1]
    assert (_NUMERICS_REVISION, record[:32]) == (2, b"56a7b3dfb775eda87127978656b27e37")


def test_a_later_version_is_refused_and_left_whole(tmp_path):
    later = b'{"journal_version":3,"more":1}\n\0rows of another kind'
    (tmp_path / "out.partial").write_bytes(later)
    with pytest.raises(OptionError, match=r"has version 3.*Upgrade"):
        Journal(tmp_path / "out.partial")
    assert (tmp_path / "out.partial").read_bytes() == later


def test_a_journal_that_is_cut_anywhere_keeps_its_whole_rows(tmp_path):
    old_key, new_key, row = b"0" * 32, b"1" * 32, b'{"error":null}\n'
    whole = old_key + b" " + row + b'{"journal_version":2}\n' + new_key + b" 7 " + row
    for length in range(len(whole) + 1):
        (tmp_path / "out.partial").write_bytes(whole[:length])
        with Journal(tmp_path / "out.partial") as journal:
            journal.append(b"2" * 32, {"error": None}, Length())
        with Journal(tmp_path / "out.partial") as journal:
            assert journal.old_keys == ({old_key} if length > len(old_key + row) else set())
            assert (journal.length_of_result(new_key) == Length(7), journal.read(b"2" * 32)) == (
                length == len(whole),
                row,
            )


def test_each_engine_option_is_in_the_key_or_cannot_make_a_row_stale():
    """Add a new option to RESULT_OPTIONS, unless it belongs to one of these kinds."""
    in_the_fingerprint = """
        model revision load_format hf_overrides rope_scaling runner convert dtype quantization kv_cache_dtype
        backend device tokenizer tokenizer_revision
    """
    in_other_fields = "chat_template generation_config max_model_len kv_cache_tokens kv_cache_memory_bytes enable_lora"
    without_effect = """
        download_dir max_num_seqs max_num_batched_tokens num_threads enable_prefix_caching speculative_config
        language_model_only encoder_cache_gb enable_sleep_mode
        enable_head_screening weight_cache_dir weight_cache_gb gpu_memory_utilization enforce_eager async_scheduling
        max_loras max_lora_rank tensor_parallel_size pipeline_parallel_size pipeline_layer_partition
        decode_context_parallel_size data_parallel_size data_parallel_backend swap_space
        context_parallel_size enable_expert_parallel distributed_executor_backend ray_address hf_token
        max_step_seconds scheduling_policy prefix_cache_dir prefix_cache_dir_bytes skip_memory_check
    """
    known = [*RESULT_OPTIONS, *MEDIA_OPTIONS, *in_the_fingerprint.split(), *in_other_fields.split()]
    known += without_effect.split()
    assert sorted(field.name for field in fields(EngineOptions)) == sorted(known)
