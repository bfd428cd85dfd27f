"""An update must reach every replica: those that are up, those that start again, and those on other hosts."""

import errno
import os
import pickle
import signal
import threading
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from support.policies import NEW, OLD, OPTIONS, UP, fresh, outcome, write
from support.servers import wait_for

from headrace import LLM, ModelError
from headrace.core.options import EngineOptions
from headrace.engine import messages
from headrace.engine.replicas.ray_snapshots import SnapshotReceiver, SnapshotSender
from headrace.loading.model import Model
from headrace.loading.new_weights import snapshot_of
from headrace.weights.snapshot import Snapshot


def test_replicas_that_start_again_have_the_update(tmp_path):
    def replicas():
        return llm.stats()["replicas"]

    def restart(index):
        os.kill(replicas()[index]["pid"], signal.SIGKILL)
        wait_for(lambda: replicas()[index]["num_restarts"] and replicas()[index]["is_up"])

    def check_both():
        before = [one["num_generated_tokens"] for one in replicas()]
        assert outcome(llm, "A") == expected  # too short for a prefix, so that its two requests part
        assert all(one["num_generated_tokens"] > count for one, count in zip(replicas(), before, strict=True))
        assert {one["fingerprint"] for one in replicas()} == {llm.stats()["fingerprint"]}

    expected = fresh(write(tmp_path / "new", NEW), "A")
    with LLM(write(tmp_path / "old", OLD), **OPTIONS, data_parallel_size=2) as llm:
        with pytest.raises(ModelError, match="has shape"):
            llm.update_weights(NEW | {UP: NEW[UP].T})
        llm.update_weights(NEW)
        check_both()
        llm.sleep(2)
        restart(0)
        llm.wake_up()
        check_both()
        for pid in (pids := [one["pid"] for one in replicas()]):
            os.kill(pid, signal.SIGSTOP)  # so that they die with the call unanswered
        threading.Timer(0.1, lambda: [os.kill(pid, signal.SIGKILL) for pid in pids]).start()
        llm.sleep(1)
        llm.wake_up()
        assert outcome(llm, "A") == expected


def test_a_replica_on_another_host_is_sent_each_update_once(tmp_path, monkeypatch):
    def ask(step, *arguments):
        steps.append(step)
        return pickle.loads(pickle.dumps(getattr(receiver, step)(*pickle.loads(pickle.dumps(arguments)))))

    def sent(snapshot):
        return sender.localised(messages.Call("check_weights", (snapshot,)))

    monkeypatch.setattr(Snapshot, "is_in_reach", False)
    monkeypatch.setattr("headrace.weights.snapshot._PIECE_BYTES", 1 << 19)
    options = EngineOptions(model=write(tmp_path, OLD))
    facts, steps, receiver, sender = Model(options).facts, [], SnapshotReceiver(), SnapshotSender(ask, "far")
    num_files = psutil.Process().num_fds()
    for weights in (NEW, OLD, NEW):
        (copy,) = sent(snapshot := snapshot_of(weights, facts, None)).arguments
        assert copy.path != snapshot.path
        np.testing.assert_array_equal(copy.open().tensors[UP].read(0, len(weights[UP])), weights[UP])
        assert sender.localised(messages.Call("set_state", (snapshot, 1))).arguments == (copy, 1)
        assert sender.localised(messages.Load(options, None, (snapshot, 2))).state == (copy, 2)
    assert steps.count("finish") == 3
    assert psutil.Process().num_fds() <= num_files + 2  # the latest and its copy

    snapshot = snapshot_of(OLD, facts, None)
    monkeypatch.setattr("tempfile.TemporaryFile", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    assert "On far: Cannot keep a copy" in str(sent(snapshot).error)
