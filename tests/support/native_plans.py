"""Random native plans and batches. Caches and buffers are as small as they can be, so that an overrun leaves them."""

import functools
import tempfile
from itertools import accumulate

import numpy as np

from headrace.backends.cpu import _native
from headrace.backends.cpu._native import Activation, Number, Offsets, Rounding
from headrace.core.batch import LOGPROBS_MODES, NO_BLOCK, Chunk, Readout, Sampling
from support.native_calls import INTEGERS, number_of_panels

NUM_SLOTS = 3
NUM_TABLES = 2


class RandomPlan:
    """A value is a buffer and its width. Other ranks are played by noise."""

    def __init__(self, call):
        self.call = call
        self.max_rows, self.num_tokens = call.size(call.choice([4, 20, 150])), call.size(40)
        self.adapts = call.chance(0.3)
        self.tensor, self.context = (self._group(call.randint(1, 3)) if call.chance(0.25) else None for _ in range(2))
        self.plan = call(_native.Plan, self.max_rows, *(group and group[0] for group in (self.tensor, self.context)))
        self.num_frequencies = self.input_width = self.output_width = 0
        self.reaches = [1] * NUM_TABLES  # the most keys that a row sees through each table
        # Of each table whose blocks are dealt, the ranks that hold them.
        self.holders = [self._group(call.randint(1, 3)) if call.chance(0.25) else None for _ in range(NUM_TABLES)]

    def build(self):
        call, plan = self.call, self.plan
        for table, holders in enumerate(self.holders):
            if holders:
                call(plan.deal_blocks, table, holders[0])
        anywhere = [self._linear, self._linear, self._linear, self._norm, self._elementwise, self._experts]
        anywhere += [self._gather_columns] * bool(self.tensor)
        in_body = [self._attention, self._attention, self._rope, self._convolve, self._recurrence, self._between_ranks]
        x = self._start()
        for op in call.choices(anywhere + in_body, k=call.randint(0, 3)):
            x = op(*x)
        call(plan.begin_tail)
        x = self._apply(plan.take_rows, x[1], x[0])
        if call.flag():
            x = call.choice(anywhere)(*x)
        if call.flag():
            x = self._head(*x)
        call(plan.finish, x[0])
        self.output_width = x[1]

    def chunks(self):
        """With the blocks and states that they need."""
        call, chunks, num_blocks = self.call, [], 0
        spare = call.choice([self.max_rows, call.randint(1, self.max_rows)])
        while spare:
            length = spare if call.flag() or len(chunks) == 4 else call.size(spare)
            start = call.choice([0, call.size(20), call.size(400)])
            count = number_of_panels(start + length)
            num_given = length if self.needs_input else call.choice([0, call.randint(0, length)])
            chunk = Chunk(
                call.choices(range(self.num_tokens), k=length),
                start,
                [self._table(reach, start, range(num_blocks, num_blocks + count)) for reach in self.reaches],
                prompt_length=call.size(500),
                frequencies=[call.random() for _ in range(self.num_frequencies * call.flag())],
                coordinates=call.choices(range(1 << 26), k=3 * length * call.flag()),
                **{"inputs" if self.needs_input else "embeddings": call.floats(num_given, self.input_width).tobytes()},
                earlier_coordinates=call.choices(range(99), k=call.randint(0, 10)),
                media_rows=(media_rows := sorted(call.sample(range(length), call.randint(0, length)))),
                media=call.floats(len(media_rows), self.input_width).tobytes(),
                spans=[(call.randint(0, start + length - 1), start + length)] * call.flag(),
                state_slot=len(chunks),
                state_source=call.randint(-1, len(chunks)),
                state_snapshot=call.randint(-1, len(chunks)),
                num_drafts=call.choice([0, call.randint(0, length)]),
                adapter_slot=call.randrange(-1, NUM_SLOTS) if self.adapts else -1,
            )
            chunks.append(chunk)
            spare, num_blocks = spare - length, num_blocks + count
        return chunks, num_blocks

    def _table(self, reach, start, blocks):
        """With a hole wherever there may be one. Half of the tables keep runs of blocks on one holder."""
        num_holes = max(0, start + 1 - reach) // 16
        held = self.call.sample(blocks, len(blocks) - num_holes)
        return [NO_BLOCK] * num_holes + (sorted(held, key=lambda block: block % 2) if self.call.flag() else held)

    def _group(self, size):
        index, seed = self.call.randrange(size), self.call.getrandbits(32)
        if size == 1 and self.call.flag():  # never spoiled: it would wait for other members
            with tempfile.TemporaryFile() as file:
                return _native.SharedExchange(1, 0, file.fileno()), 1, 0

        def carry(slots):
            for slot in slots[:index] + slots[index + 1 :]:
                slot[:] = np.random.default_rng(seed).integers(0, 256, len(slot), np.uint8) & 0xB3

        return self.call(_native.CarriedExchange, size, index, carry), size, index

    def _bounds(self, count, unit=1, group=None):
        """That deal `count` to this rank, of the tensor ranks or of `group`."""
        _, size, index = group or self.tensor
        shares = [
            count if rank == index else unit * self.call.choice([0, 8, self.call.size(9)]) for rank in range(size)
        ]
        return [0, *accumulate(shares)]

    def _buffer(self, width, rounding=Rounding.none):
        return self.call(self.plan.buffer, width, rounding)

    def _apply(self, op, width, *arguments):
        self.call(op, *arguments, out := self._buffer(width))
        return out, width

    def _start(self):
        call, width = self.call, self.call.size(self.call.choice([40, 300]))
        self.needs_input = call.chance(0.2)
        if self.needs_input:
            first = call.randint(0, 5)
            self.input_width = first + width + call.randint(0, 1)
            return self._apply(self.plan.input, width, first, self.input_width)
        self.input_width = width
        table, deltas = (
            call.matrix(call.layout(), self.num_tokens, width),
            self._deltas(1, self.num_tokens, width, True),
        )
        bounds = self._bounds(self.num_tokens) if self.tensor and call.flag() else []
        self.num_tokens = bounds[-1] if bounds else self.num_tokens
        return self._apply(self.plan.embed, width, table, deltas, bounds)

    def _deltas(self, num_experts, num_outputs, num_inputs, is_table=False):
        call = self.call
        if not self.adapts or not (
            deltas := call(_native.Deltas, NUM_SLOTS, num_experts, num_outputs, num_inputs, is_table)
        ):
            return None

        def stacked(outputs, inputs):
            return call.float_matrix(_stacked_rows(num_experts, outputs), inputs)

        for slot in call.sample(range(NUM_SLOTS), 2):
            rank, replacement = call.size(70), stacked(num_outputs, num_inputs) if call.chance(0.3) else None
            shapes = (
                [(num_outputs, rank), (num_inputs, rank)] if is_table else [(rank, num_inputs), (num_outputs, rank)]
            )
            halves = [stacked(*shape) for shape in shapes] if call.chance(0.8) else [None, None]
            delta = call(_native.Delta, replacement, call.floats(num_outputs) if call.flag() else None, *halves)
            call(deltas.set, call.runtime, slot, delta)
        return deltas

    def _projection(self, width, num_outputs, num_experts=1, *, layout=None, is_direct=False):
        """A direct one reads its input in order, and rounded if it can."""
        call, columns, order = self.call, width, []
        if not is_direct and call.chance(0.2):
            columns = call.size(width + 20)
            order = call.choices(range(-1, width), k=columns * num_experts)
        matrix = call.matrix(layout or call.layout(), _stacked_rows(num_experts, num_outputs), columns, order)
        bias = call.floats(num_experts * num_outputs) if not is_direct and call.flag() else None
        deltas = None if is_direct else self._deltas(num_experts, num_outputs, width)
        return call(_native.Projection, matrix, bias, is_direct or call.flag(), deltas)

    def _resized(self, x, width, new_width):
        return self._apply(self.plan.linear, new_width, x, self._projection(width, new_width), None, None, None)[0]

    def _linear(self, x, width):
        call, new_width, layout = self.call, self.call.size(100), self.call.layout()
        residual = self._resized(x, width, new_width) if call.chance(0.3) else None
        if is_grouped := layout[0] in INTEGERS and call.flag():
            grouped = self._buffer(width, Rounding.rotated if layout[-1] else Rounding.plain)
            if call.flag():
                call(self.plan.quantize, x, grouped)
            else:
                call(self.plan.linear, x, self._projection(width, width), None, None, None, grouped)
            x = grouped
        projection = functools.partial(self._projection, width, new_width, layout=layout, is_direct=is_grouped)
        activation, up = call.choice([None, *Activation]), projection() if call.flag() else None
        return self._apply(self.plan.linear, new_width, x, projection(), activation, up, residual)

    def _head(self, x, width):
        """Of a kind that may be screened."""
        call, size = self.call, 255 + self.call.size(100)
        values = call.choice([Number.float32, Number.bfloat16, Number.float8, Number.int8])
        layout = values, Number.float16, 32, Offsets.none, values == Number.int8 and call.flag()
        head = self._projection(width, call.choice([size, 16 * number_of_panels(size)]), layout=layout, is_direct=True)
        logits = self._apply(self.plan.linear, size, x, head, None, None, None)
        return self._gather_columns(*logits) if self.tensor else logits

    def _norm(self, x, width):
        call = self.call
        size = call.choice([size for size in range(1, width + 1) if width % size == 0])
        count = call.choice([size, width])
        bias = call.floats(count) if call.flag() else None
        return self._apply(self.plan.norm, width, x, size, call.floats(count), bias, 1e-5, call.flag())

    def _elementwise(self, x, width):
        call, plan = self.call, self.plan
        other, _ = self._apply(plan.activate, width, x, call.choice(list(Activation)))
        if call.chance(0.3):
            other, _ = self._apply(plan.affine, width, other, call.floats(width), call.floats(width))
            other, _ = self._apply(plan.soft_cap, width, other, 2.0)
        if call.chance(0.3):
            count = call.randint(1, 4)
            wide, _ = self._apply(plan.repeat, count * width, other)
            wide, _ = self._apply(plan.mul, count * width, wide, self._resized(x, width, call.choice([1, count])))
            other, _ = self._apply(call.choice([plan.sum_runs, plan.add_parts]), width, wide)
            first = call.randrange(width)
            return self._apply(plan.columns, width - first, other, first)
        return self._apply(call.choice([plan.add, plan.mul]), width, x, other)

    def _rope(self, x, width):
        call, plan = self.call, self.plan
        count = self.num_frequencies = call.size(20)
        frequencies, axes = [call.random() for _ in range(count)], call.choices(range(3), k=count)
        rotation = call(
            _native.Rotation,
            frequencies,
            axes,
            1.0,
            call.size(999),
            call.randint(0, 9),
            call.size(999),
            call.randint(0, 3),
        )
        angles, _ = self._apply(plan.angles, 2 * count, rotation)
        head_dim = 2 * count + call.randint(0, 3)
        x, width = self._resized(x, width, new_width := head_dim * call.randint(1, 3)), new_width
        x, _ = self._apply(plan.rope, width, x, angles, head_dim)
        return self._apply(plan.length_scale, width, x, 1 + call.size(300), call.flag(), call.choice([0.0, 0.1]))

    def _attention(self, x, width):
        call, head_dim, table = self.call, self.call.size(40), self.call.randrange(NUM_TABLES)
        holders = self.holders[table]
        kv_width = head_dim * (1 if holders else call.randint(1, 3))
        q_width = kv_width * call.choice([1, 2, 3, 7])
        lengths = call.choice(
            [(0, 0, 0), (call.size(300), 0, 0), (0, call.size(200), 0), (0, 0, 2 ** call.randint(0, 4))]
        )
        window, chunk_length, pool_length = lengths
        causal = bool(pool_length) or call.chance(0.8)
        queries = [self._resized(x, width, q_width)] * (3 if chunk_length else 1)
        k, v = (self._resized(x, width, kv_width) for _ in range(2))
        numbers = call.choices([Number.float32, Number.float16, Number.float8, Number.int8], k=2)
        formats = [call(_native.CacheFormat, number, call.choice([0.0, 0.1])) for number in numbers]
        visibility = call(
            _native.Visibility, causal, *lengths, 0 if chunk_length or pool_length else call.randint(0, 1), 0, 0
        )
        self.reaches[table] = max(self.reaches[table], window if causal and window else 1 << 24)
        pools = (
            self._apply(self.plan.indexer, call.size(9), queries[0], k, pool_length, table)[0] if pool_length else None
        )
        cache = call(self.plan.key_cache, kv_width // head_dim, head_dim, *formats, table)
        call(self.plan.store, k, v, cache)
        sinks = call.floats(q_width // head_dim).tolist() if call.flag() else []
        scoring = call(_native.Scoring, 0.3, call.choice([0.0, 2.0]), sinks)
        bounds = self._bounds(q_width // head_dim, group=holders) if holders else []
        call(self.plan.attention, queries, pools, cache, visibility, scoring, out := self._buffer(q_width), bounds)
        return out, q_width

    def _experts(self, x, width):
        call, count, own_inner = self.call, self.call.randint(1, 4), self.call.size(40)
        inner_bounds = self._bounds(own_inner, call.choice([1, 4])) if self.tensor and call.flag() else []
        expert_bounds = self._bounds(count) if self.tensor and call.flag() else []
        inner, total = (inner_bounds or [own_inner])[-1], (expert_bounds or [count])[-1]
        logits, new_width = self._resized(x, width, total), call.size(40)
        routing = call(
            _native.Routing, call.randint(1, min(total, 4)), call.flag(), call.floats(total).tolist() * call.flag()
        )
        gate, up = (self._projection(width, own_inner, count) for _ in range(2))
        matrices = gate, up, self._projection(inner, new_width, count)
        rest = (
            call.choice(list(Activation)),
            call.choice([None, _native.Clamp(1, 2)]),
            inner,
            inner_bounds,
            expert_bounds,
        )
        return self._apply(self.plan.experts, new_width, x, logits, routing, *matrices, *rest)

    def _convolve(self, x, width):
        return self._apply(self.plan.convolve, width, x, self.call.floats(width * self.call.size(16)).tolist())

    def _recurrence(self, x, width):
        call, key_dim, num_key_heads = self.call, self.call.size(20), self.call.randint(1, 2)
        num_heads = num_key_heads * call.randint(1, 2)
        widths = [key_dim * num_key_heads] * 2 + [call.size(40) * num_heads] + [num_heads] * 2
        inputs = [self._resized(x, width, one) for one in widths]
        rates, biases, skips = call.floats(3, num_heads).tolist()
        write_gates = call.choice([inputs.pop(), None])
        weights = call(_native.RecurrenceWeights, rates, biases, skips if write_gates is None else [])
        return self._apply(self.plan.recurrence, widths[2], *inputs, write_gates, key_dim, weights)

    def _gather_columns(self, x, width):
        bounds = self._bounds(width)
        return self._apply(self.plan.gather_columns, bounds[-1], x, bounds)

    def _between_ranks(self, x, width):
        if self.context:
            return self._apply(self.plan.gather_rows, width, x)
        self.call(self.plan.hand_over, self._group(2)[0], x)
        return x, width


def _stacked_rows(num_experts, num_outputs):
    return (num_experts - 1) * 16 * number_of_panels(num_outputs) + num_outputs


def random_readout(call, row, vocab_size, *, is_greedy=False):
    def tokens():
        return [call.choice([0, vocab_size - 1, call.randrange(vocab_size)]) for _ in range(call.choice([0, 1, 9]))]

    if not is_greedy and call.chance(0.2):
        return Readout(row, call.randint(0, 3), call.randrange(vocab_size))
    sampling = Sampling(
        temperature=0.0 if is_greedy else call.choice([0.0, 1e-30, 0.7, 1e30]),
        top_k=call.choice([0, 1, call.size(vocab_size + 1)]),
        top_p=call.choice([1.0, 0.9, 1e-45]),
        min_p=call.choice([0.0, 0.1, 1.0]),
        repetition_penalty=call.choice([1.0, 1.3, 0.0]),
        presence_penalty=call.choice([0.0, -2.0]),
        frequency_penalty=call.choice([0.0, 2.0]),
        logit_bias=tuple((token, call.choice([1.0, 100.0, -np.inf])) for token in tokens()),
        seed=call.getrandbits(64),
        sample_index=call.randrange(9),
    )
    num_logprobs, history = None if is_greedy else call.choice([None, 0, call.size(vocab_size + 1)]), tokens()
    mask = call.randbytes(-(-vocab_size // 8) * call.chance(0.3))
    mode = call.choice(LOGPROBS_MODES)
    return Readout(
        row, num_logprobs, 0, sampling, call.size(999), history, call.randint(0, len(history)), tokens(), mask, -1, mode
    )
