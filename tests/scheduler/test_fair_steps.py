"""Steps are bounded in time and shared between prompts, by a made-up machine's clock."""

import itertools
import math
from dataclasses import replace

import pytest
from support.machines import ESTIMATE, Machine, small_model

from headrace.core.batch import Batch, Chunk
from headrace.scheduler.cost import StepCost, Work
from headrace.scheduler.stopwatch import Stopwatch

LONG, STREAM, SHORT = 1, 2, 3


def alone(*costs, length=6000):
    machine = Machine(*costs)
    machine.add(LONG, length)
    return machine.finish()


def beside_a_stream(*costs, length=6000, **options):
    machine = Machine(*costs, **options)
    machine.add(STREAM, 20, max_tokens=9999)
    machine.step()
    machine.step()
    machine.add(LONG, length)
    return machine


def longest_gap(times):
    return max(later - earlier for earlier, later in itertools.pairwise(times))


@pytest.mark.parametrize("num_states", [0, 40], ids=["dense", "hybrid"])
@pytest.mark.parametrize(("slowness", "key_seconds"), [(1, 4.5e-7), (0.6, 2e-7), (2, 9e-7), (0.5, 1.2e-6)])
def test_a_long_prompt_a_stream_and_short_requests_share_the_steps(slowness, key_seconds, num_states):
    costs = (lambda num_rows: slowness * small_model(num_rows)), key_seconds
    usual, machine = alone(*costs), beside_a_stream(*costs, num_states=num_states)
    started, waits = machine.now, []
    for request_id in range(SHORT, SHORT + 5):
        for _ in range(5):
            machine.step()
        machine.add(request_id, 5)
        waits.append(machine.steps[-1][1] + machine.finish(request_id))  # as if it came when that step began
    machine.finish(LONG)
    assert longest_gap(machine.times[STREAM]) < min(0.25, 0.03 * usual)
    assert max(waits) < 0.05 * usual
    assert machine.times[LONG][0] - started < 1.35 * usual


def test_a_slow_model_gets_three_decode_steps():
    machine = beside_a_stream(lambda num_rows: math.hypot(0.3, 0.1 * num_rows), 1e-6, length=300)
    machine.finish(LONG)
    assert 0.6 < longest_gap(machine.times[STREAM][10:]) < 1.3


def test_a_prompt_keeps_half_of_its_speed_with_experts():
    costs = (lambda num_rows: 0.02 + 1.5 * (1 - 0.94**num_rows) + 0.003 * num_rows), 6e-7
    estimate = replace(ESTIMATE, layer_seconds=lambda num_rows: math.hypot(0.5 - 0.5 * 0.94**num_rows, num_rows / 600))
    machine = beside_a_stream(*costs, estimate=estimate)
    assert machine.finish(LONG) < 2.2 * alone(*costs)
    assert max(num_rows for num_rows, _ in machine.steps) < 400


def test_the_bound_follows_a_machine_that_slows_down():
    slowness = [1]
    machine = beside_a_stream(lambda num_rows: slowness[0] * small_model(num_rows), 0, length=9000)
    for _ in range(20):
        machine.step()
    slowness[0] = 3
    machine.finish(LONG)
    assert longest_gap(machine.times[STREAM][30:]) < 0.25


@pytest.mark.parametrize("options", [{"caller": 0}, {"max_seconds": math.inf}, {"max_num_seqs": 1}], ids=str)
def test_steps_are_full_if_nobody_waits_for_them(options):
    caller = options.get("caller")
    machine = Machine(**{} if caller is not None else options)
    machine.add(LONG, 2048, caller=caller)
    machine.add(SHORT, 2048, caller=caller)
    machine.finish()
    assert [num_rows for num_rows, _ in machine.steps] == [512] * 8


def test_a_server_with_one_prompt_is_ready_for_another_at_next_to_no_cost():
    machine = Machine(expects_arrivals=True)
    machine.add(LONG, 6000)
    assert machine.finish() < 1.03 * alone()
    assert max(seconds for _, seconds in machine.steps) < 0.045 * alone()


def test_short_prompts_pass_long_ones_and_equal_ones_keep_their_order():
    machine = Machine()
    for request_id, length in enumerate([2000, 2000, 2000, 600, 30]):
        machine.add(request_id, length)
    machine.finish()
    assert list(machine.times) == [4, 3, 0, 1, 2]
    assert machine.times[0][0] < 0.5 * machine.now


def test_a_short_request_passes_more_long_prompts_than_are_read_at_once():
    machine = Machine()
    for request_id in range(20):
        machine.add(request_id, 1000)
    for _ in range(3):
        machine.step()
    assert len(machine.scheduler.queues.running) == 8
    machine.add(20, 10)
    assert machine.finish(20) < 0.1


def test_a_flood_of_short_prompts_leaves_a_long_one_half_of_the_time():
    machine = Machine()
    machine.add(0, 3000)
    for request_id in range(1, 200):
        machine.add(request_id, 40)
    assert machine.finish(0) < 2.6 * alone(length=3000)
    assert len(machine.times) in range(50, 199)


def test_a_cached_prompt_counts_as_short():
    machine = Machine()
    machine.add(0, [7] * 3000)
    machine.finish()
    machine.add(LONG, 2000)
    machine.step()
    machine.add(SHORT, [7] * 3000 + [8] * 5)
    assert machine.finish(SHORT) < 0.25


@pytest.mark.parametrize("num_before", [0, 1])
def test_a_prompt_waits_for_the_prefix_that_another_is_reading(num_before):
    machine = Machine()
    for request_id in range(num_before):
        machine.add(request_id, 1000)
    machine.add(10, [7] * 1600 + [8] * 400)
    machine.add(11, [7] * 1600 + [9] * 10)
    machine.finish()
    assert machine.scheduler.num_cached_tokens == 1600


def test_the_lowest_priority_goes_first_whoever_sent_it():
    machine = Machine(max_num_seqs=1)
    for request_id, priority in enumerate([5, 0, -3, 5, 0]):
        machine.add(request_id, 10, caller=request_id % 2, priority=priority)
    machine.finish()
    assert list(machine.times) == [2, 1, 4, 0, 3]


@pytest.mark.parametrize("options", [{"max_num_seqs": 2}, {"num_blocks": 30}, {}], ids=["seats", "memory", "rows"])
def test_an_urgent_request_takes_what_it_lacks_from_the_least_urgent(options):
    machine = Machine(**options)
    machine.add(0, 200 if options else 5000, max_tokens=30, priority=2)
    machine.step()
    machine.add(1, 200, max_tokens=30, priority=1)
    machine.step()
    machine.step()
    machine.add(2, 200, priority=0)
    least_urgent, other = (machine.scheduler.sequences[request_id] for request_id in (0, 1))
    assert machine.finish(2) < 0.4
    assert (least_urgent.epoch, other.epoch) == (bool(options), 0)
    machine.finish()
    assert [len(machine.times[request_id]) for request_id in range(3)] == [30, 30, 1]


def batch_of(num_rows):
    return Batch([Chunk([0] * num_rows, 0, [])])


def test_one_interrupted_step_hardly_moves_the_costs():
    cost = StepCost(ESTIMATE)
    for seconds in [0.06] * 30 + [60]:
        cost.learn(batch_of(1), seconds)
    assert 0.06 < cost.seconds(Work(1)) < 0.07


@pytest.mark.parametrize(("is_pipeline", "expected"), [(False, [(99, 5), (1, 1)]), (True, [(99, 5)])])
def test_a_step_is_not_charged_for_waiting_behind_another(is_pipeline, expected):
    cost, lessons = StepCost(ESTIMATE, clock=iter([0, 0, 5, 6]).__next__), []
    cost.learn = lambda batch, seconds: lessons.append((len(batch.chunks[0].token_ids), seconds))
    stopwatch = Stopwatch(cost, is_pipeline=is_pipeline)
    stopwatch.start(batch_of(99))
    stopwatch.start(batch_of(1))
    stopwatch.stop()
    stopwatch.stop()
    assert lessons == expected


def test_a_callers_more_urgent_requests_do_not_make_its_others_give_way_at_every_step():
    machine = Machine(max_num_seqs=2)
    machine.add(0, 5, max_tokens=40, caller=0)
    machine.add(1, 5, max_tokens=20, caller=0, priority=1)
    machine.step()
    machine.add(2, 5, caller=1, priority=1)
    machine.finish()
    assert machine.scheduler.num_preemptions == 0
