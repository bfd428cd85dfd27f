"""An adapter must reach a replica whose host does not have its files."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
from support import pinned, seeded

from headrace.core.adapters import AdapterRef
from headrace.core.request import Request
from headrace.engine import messages
from headrace.engine.replicas import ray_adapters
from headrace.weights.adapters.folder import AdapterFiles


def test_each_is_sent_once_and_kept_while_a_request_has_it(tmp_path, monkeypatch):
    def ask(step, *arguments):
        steps.append(step)
        with pytest.MonkeyPatch.context() as far:
            far.setattr(os.path, "isdir", lambda path, real=os.path.isdir: "near" not in str(path) and real(path))
            return getattr(receiver, step)(*pickle.loads(pickle.dumps(arguments)))

    def request(name, rank):
        files = AdapterFiles.find(str(folder := seeded.write_lora(tmp_path / name, tensors, rank)))
        ref = AdapterRef(name, os.fsencode(folder), files.version(), files.digest())
        return Request(id=rank, prompt_token_ids=[1], max_tokens=1, adapter=ref)

    def sent(one):
        return Path(os.fsdecode(sender.localised(messages.Add([one])).requests[0].adapter.folder))

    monkeypatch.setattr(ray_adapters, "_PIECE_BYTES", 5000)
    monkeypatch.setattr(ray_adapters, "_NUM_IDLE", 1)
    steps, tensors = [], seeded.tensors_of(pinned.QWEN2)
    receiver, sender = ray_adapters.AdapterReceiver(), ray_adapters.AdapterSender(ask, "far")
    assert (sent(request("shared", 1)), steps) == (tmp_path / "shared", ["find"])

    copy = sent(running := request("near", 2))
    assert copy != tmp_path / "near"
    assert AdapterFiles.find(str(copy)).digest() == running.adapter.digest
    ended = [sent(request(f"near-{rank}", rank)) for rank in (3, 4, 5)]
    assert [folder.exists() for folder in (copy, *ended)] == [True, False, True, True]
    steps.clear()
    assert (sent(running), steps) == (copy, [])

    lost = request("near-lost", 6)
    shutil.rmtree(tmp_path / "near-lost")
    assert sent(lost) == tmp_path / "near-lost"  # for the replica to refuse
