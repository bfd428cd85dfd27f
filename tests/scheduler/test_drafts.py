"""Where drafts come from, and how many a step gets by a made-up machine's clock."""

import random

import pytest
from support.machines import Machine, small_model

from headrace.core.batch import Sampling
from headrace.scheduler.ngram import NgramDrafter
from headrace.scheduler.recent_text import RecentText
from headrace.scheduler.speculation import Speculator


def text(seed, length=200, num_words=50_000):
    return random.Random(seed).choices(range(1, num_words), k=length)


def seconds(outputs, layers=small_model, *, drafts):
    """Of each stream, whose prompt is `text` of its index."""
    machine = Machine(layers)
    if drafts:
        machine.scheduler.speculator = Speculator(NgramDrafter(15, 1, 8, RecentText()), machine.cost)
    for index, output in enumerate(outputs):
        machine.texts[index] = dict(enumerate(output, 200))
        machine.add(index, text(index), len(output), caller=0, sampling=Sampling(seed=index))
    machine.finish()
    all_started = max(times[0] for times in machine.times.values())
    return [times[-1] - all_started for times in machine.times.values()]


def speed_ups(outputs, *costs):
    plain, drafted = (seconds(outputs, *costs, drafts=drafts) for drafts in (False, True))
    return [before / after for before, after in zip(plain, drafted, strict=True)]


def test_copying_and_editing_are_quick():
    edited = [token if index % 20 else 7 for index, token in enumerate(text(0)) if index % 33]
    assert speed_ups([text(0)])[0] > 4.5
    assert speed_ups([edited])[0] > 2.5


@pytest.mark.parametrize("num_streams", [1, 16])
def test_matches_that_lead_nowhere_cost_next_to_nothing(num_streams):
    assert min(speed_ups([text(99 + index, num_words=12) for index in range(num_streams)])) > 0.98


def test_a_machine_on_which_rows_are_never_cheap_is_found_out():
    edited = [token if index % 8 else 7 for index, token in enumerate(text(0))]
    assert speed_ups([edited])[0] > 1.5
    assert speed_ups([edited], lambda num_rows: 0.01 * num_rows)[0] > 0.9


def test_a_stream_that_copies_hardly_slows_many_that_do_not():
    copying, *others = speed_ups([text(0)] + [text(99 + index, 100) for index in range(7)])
    assert copying > 1.25
    assert min(others) > 0.8


def test_recent_text_is_found_only_by_its_owner_and_never_runs_into_another():
    recent = RecentText()
    ours, theirs = recent.owner_of("a"), recent.owner_of("b")
    first, second = text(1, 50), text(2, 50)
    recent.add(ours, first)
    recent.add(theirs, second)
    assert recent.find(ours, first[:45], 15) == (45, first[45:])
    assert recent.find(theirs, [1, *second[5:8]], 2) == (3, second[8:10])
    assert recent.find(ours, second[:20], 15) == recent.find(theirs, first[:20], 15) == (0, [])


def test_old_text_gives_way_and_a_huge_one_keeps_its_end():
    recent = RecentText()
    owners = [recent.owner_of(str(index)) for index in range(4)]
    texts = [list(range(index, index + length)) for index, length in enumerate([99, 90_000, 500_000, 100_000])]
    for owner, tokens in zip(owners, texts, strict=True):
        recent.add(owner, tokens)
    recent.add(owners[0], [])

    def is_found(index, end):
        ends = range(end, end + 5)  # since any one run may have lost its slot to another
        return any(recent.find(owners[index], texts[index][at - 9 : at], 1)[1] == [texts[index][at]] for at in ends)

    assert [is_found(index, -20) for index in range(4)] == [False, False, True, True]
    assert not is_found(2, 20)
