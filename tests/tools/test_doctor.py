"""`headrace doctor`, on layers so narrow that timing them costs nothing."""

import getpass
import json
import platform
import time
from dataclasses import replace

import pytest

from headrace.backends.cpu import _native
from headrace.cli.doctor import doctor
from headrace.core.errors import HeadraceError
from headrace.core.topology import Threads
from headrace.tools.doctor import bits, speed
from headrace.tools.peaks import Peaks

ISAS = _native.supported_isas()
NARROW = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture
def narrow(monkeypatch):
    monkeypatch.setattr(speed, "_SHAPE", speed._SHAPE | NARROW)
    monkeypatch.setattr(speed, "_LAYER_WEIGHTS", 1e12)
    monkeypatch.setattr(speed, "_MAX_REPEATS", 1)
    monkeypatch.setattr(Peaks, "of", lambda _: Peaks(1e10, {"float": 1e11, "8-bit": 4e11, "4-bit": 4e11}))
    monkeypatch.setattr(bits, "CASES", {"4 bits": bits.CASES["4 bits"]})


@pytest.mark.parametrize("isa", ISAS)
def test_the_shipped_digests_are_this_revision_s(isa):
    """After a change of the numerics revision, copy the new digests from this failure into tools/doctor/bits.py."""
    found = {name: bits.digest_of(case, isa, 1 if isa == "portable" else 3) for name, case in bits.CASES.items()}
    assert found == {name: case.digest for name, case in bits.CASES.items()}
    assert len(set(found.values())) == len(found)


def test_the_json_has_every_part_and_nothing_private(narrow, capsys, monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "6.8.1-built-by-alice")
    doctor(as_json=True)
    report = json.loads(text := capsys.readouterr().out)
    assert report["pinned_bits"] == {isa: {"same": True, "differing_cases": []} for isa in ISAS}
    assert (report["machine"]["usable_isas"], report["speed"]["is_complete"]) == (ISAS, True)
    assert len(report["speed"]["kernels"]) == 13
    assert all(row["share_of_limit"] > 0 for row in report["speed"]["kernels"])
    assert report["speed"]["by_threads"][-1]["num_threads"] == report["machine"]["threads"]["prefill"]
    assert " 6.8.1 " in text
    assert not [word for word in ("alice", "/", f'"{getpass.getuser()}"', f'"{platform.node()}"') if word in text]


def test_other_bits_are_shown_and_fail_the_command(narrow, capsys, monkeypatch):
    monkeypatch.setitem(bits.CASES, "4 bits", replace(bits.CASES["4 bits"], digest="other"))
    with pytest.raises(HeadraceError, match="portable kernels do not give the pinned bits"):
        doctor()
    text = capsys.readouterr().out
    assert "portable: DIFFERENT in: 4 bits" in text
    assert "float16 products" in text


def test_a_slow_machine_gets_the_rows_that_there_was_time_for(narrow):
    speeds = speed.measure(ISAS[0], Threads(2, 1), time.monotonic())
    assert (len(speeds.kernels), speeds.is_complete) == (1, False)


def test_the_chosen_counts_of_threads_are_timed():
    assert speed.thread_counts(Threads(24, 6)) == [24, 16, 8, 6, 4, 2, 1]
