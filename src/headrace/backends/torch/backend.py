"""Runs a program on a torch device: the layers, then the head for the rows that are read, then the sampler."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from headrace.backends.encoder_rows import part_encoder_rows
from headrace.backends.ngrams import NgramReader
from headrace.backends.protocol import Capacity
from headrace.backends.torch import sampler, split_attention
from headrace.backends.torch.collectives import Collective
from headrace.backends.torch.fusion import fuse
from headrace.backends.torch.lowering import Lowering, Node
from headrace.backends.torch.plugin import TorchPlugin
from headrace.backends.torch.step import Arrays, Run, StepMaker, StepShape, Tensors, bucket_for, steps_by_table, upload
from headrace.backends.torch.weights import WeightLoader
from headrace.core.adapters import Delta
from headrace.core.batch import BLOCK_TOKENS, Batch, Chunk, Readout, Result
from headrace.core.cache_groups import RECURRENT, CacheGroup, Planes
from headrace.core.weight import Weight, WeightSource
from headrace.program import ops
from headrace.program.ops import Value
from headrace.program.program import Program

MAX_HEAD_ROWS = 256  # whose logits are held at once


class _Section:
    """Nodes that run together, from the values `given` to the values `kept`."""

    def __init__(self, nodes: Sequence[Node], given: Sequence[Value], kept: Sequence[Value]) -> None:
        self.given, self._kept = given, kept
        last_reads = {value: index for index, node in enumerate(nodes) for value in node.inputs}
        self._nodes = [
            (node, [value.name for value in set(node.inputs) if last_reads[value] == index and value not in kept])
            for index, node in enumerate(nodes)
        ]

    def run(self, shape: StepShape | None, inputs: Tensors) -> list[torch.Tensor]:
        """The head has no shape, and has `adapter_slots` only if it needs them."""
        inputs = dict(inputs)
        values = {value.name: inputs.pop(value.name) for value in self.given}
        if shape:
            slots = inputs["adapter_slots"] if shape.has_adapters else None
            run = Run(len(inputs["positions"]), slots, steps_by_table(shape, inputs))
        else:
            run = Run(len(values[self.given[0].name]), inputs.get("adapter_slots"))
        for node, spent in self._nodes:
            results = node.function(run, *(values[value.name] for value in node.inputs))
            for name in spent:
                del values[name]
            values.update(
                zip(
                    (value.name for value in node.outputs),
                    [results] if isinstance(results, torch.Tensor) else results,
                    strict=True,
                )
            )
        return [values[value.name] for value in self._kept]


class _Replay:
    """A section at one padded shape, on inputs that stay where they are."""

    def __init__(
        self, plugin: TorchPlugin, function: Callable[[Tensors], list[torch.Tensor]], padding: Arrays, given: Tensors
    ) -> None:
        self.memory: Tensors = {}
        self.given = given
        self.run = plugin.compile(function, upload(padding, plugin.device, self.memory) | given)


class _Body(NamedTuple):
    """What the layers leave for the head."""

    kept: list[torch.Tensor]  # the head's inputs, and then any hidden rows; they may end with padding
    rows: range  # of the step, that this rank has computed
    adapter_slots: torch.Tensor | None  # if any row has an adapter


class TorchBackend:
    def __init__(
        self,
        plugin: TorchPlugin,
        program: Program,
        source: WeightSource,
        capacity: Capacity,
        on_loaded: Callable[[Weight], None],
    ) -> None:
        self.plugin, self.isa, self._capacity = plugin, f"{plugin.device.type}, {str(plugin.dtype)[6:]}", capacity
        self._replays: dict[tuple[bool, Hashable], _Replay] = {}  # first by whether it has adapters
        self._latest_tokens: torch.Tensor | None = None
        self._ngrams, self._num_encoded_rows = NgramReader(program, source), program.num_encoded_rows
        with self._on_device():
            self._groups = {
                role: group.connection(partial(Collective, group, plugin.device))
                for role, group in vars(capacity.links).items()
                if group
            }
            self._build(program, WeightLoader(plugin, program, source, capacity, on_loaded))
            if plugin.device.type != "cpu" and capacity.warms_up:
                self._warm_up()

    def step(self, batch: Batch) -> list[Result]:
        return self.begin_step(batch)()

    def begin_step(self, batch: Batch) -> Callable[[], list[Result]]:
        self._ngrams.fill(batch.chunks)
        with self._on_device():
            for table, source, target in batch.block_copies:
                self._copy_block(table, source, target)
            if self.plugin.updates_states_in_place:
                batch = self._with_states_in_place(batch)
            if self._num_encoded_rows:
                encoded, batch = part_encoder_rows(batch, self._num_encoded_rows)
                if encoded:
                    self._forward(self._prelude, encoded)
                if not batch.chunks:
                    return list  # which gives no results
            body = self._forward(self._body, batch.chunks)
            for values in body.kept if "next" in self._groups else ():
                self._groups["next"].send(values)
            fetch_hidden = None
            if batch.returns_hidden and self._has_hidden:  # copied now, as the head's replay may use its memory
                fetch_hidden = self._fetch({"rows": body.kept[-1][: len(body.rows)].to(torch.float32, copy=True)})
            pieces = []
            for indices, outputs in self._outputs(body, [readout.row for readout in batch.readouts]):
                readouts = [batch.readouts[index] for index in indices]
                pieces.append((self._read_out(outputs, readouts), readouts))
            self._latest_tokens = torch.cat([tensors["tokens"] for tensors, _ in pieces]) if pieces else None
            fetches = [(self._fetch(tensors), readouts) for tensors, readouts in pieces]

        def finish() -> list[Result]:
            results = [result for fetch, readouts in fetches for result in _to_results(fetch(), readouts)]
            return [*results, fetch_hidden()["rows"].numpy()] if fetch_hidden else results

        return finish

    def set_adapter(self, slot: int, deltas: Mapping[str, Delta]) -> None:
        with self._on_device():
            replays = self._replays
            self._replays = {key: replay for key, replay in replays.items() if not key[0]}
            moved = [table.set(slot, deltas.get(table.module, Delta())) for table in self._adapter_tables]
        if not (any(moved) or self._groups):  # ranks must all compile at once, and have different modules
            self._replays = replays

    def begin_read(self, group: CacheGroup, indices: Sequence[int]) -> Callable[[], Planes]:
        """An op's plane has the bytes of its tensors side by side."""
        with self._on_device():
            copies = [
                torch.cat([_as_bytes(part[list(indices)]) for part in parts], 2).cpu().numpy()
                for parts in self._planes[group]
            ]
        return lambda: copies

    def write_cache(
        self, group: CacheGroup, indices: Sequence[int], planes: Planes, discards: Sequence[tuple[int, int]]
    ) -> None:
        with self._on_device():
            for parts, plane in zip(self._planes[group], planes, strict=True):
                widths = [part[0, 0].numel() * part.element_size() for part in parts]
                for part, given in zip(parts, torch.tensor(plane).split(widths, 2), strict=True):
                    values = given.clone(memory_format=torch.contiguous_format).view(part.dtype)
                    part[list(indices)] = values.unflatten(2, part.shape[2:]).to(part.device)

    def check(self) -> None:
        """A device shows its faults when it is next used."""

    def close(self) -> None:
        self._replays.clear()

    def _copy_block(self, table: int, source: int, target: int) -> None:
        if table in self._holders:
            split_attention.copy_block(self._blocks[table], source, target, self._holders[table])
        else:
            for blocks in self._blocks[table]:
                blocks[target] = blocks[source]

    def _build(self, program: Program, weights: WeightLoader) -> None:
        capacity, lowering = self._capacity, Lowering(self.plugin, program, weights, self._capacity, self._groups)
        takes = [op for op in program.ops if isinstance(op, ops.TakeRows)]
        prelude: list[Node] = []
        sections: list[list[Node]] = [[]]
        for fused in fuse(program, self.plugin):
            if takes and fused.ops[0] is takes[0]:
                sections.append([])
            elif not isinstance(fused.ops[0], ops.TakeRows | ops.Send | ops.Receive):
                on_encoded, on_tokens = lowering.nodes(fused)
                prelude += on_encoded
                sections[-1] += on_tokens
        self._prelude = _Section(prelude, [], [])  # which caches the keys and values of cross-attention
        received = [op.out for op in program.ops if isinstance(op, ops.Receive)]
        kept = [op.x for op in program.ops if isinstance(op, ops.TakeRows | ops.Send)]
        hidden = [op.out for op in program.ops if op.out == program.hidden and takes]
        self._body, self._has_hidden = _Section(sections[0], received, kept + hidden), bool(hidden)
        self._head = _Section(sections[-1] if takes else [], [op.out for op in takes], [program.output])
        self._adapter_tables = weights.adapter_tables
        self._blocks, self._planes = lowering.caches.blocks, lowering.caches.planes
        embedded = next((op.out.width for op in program.ops if isinstance(op, ops.Embed)), 0)
        pairs = next((len(op.rotation.frequencies) for op in program.ops if isinstance(op, ops.Rope)), 0)
        self._holders = {capacity.table_of(group): holders for group, holders in lowering.holders.items()}
        self._maker = StepMaker(
            list(map(lowering.caches.num_own_blocks, capacity.num_blocks)),
            capacity.num_states,
            embedded,
            pairs,
            input_width=next((op.num_columns for op in program.ops if isinstance(op, ops.Input)), 0),
            has_segments=any(isinstance(op, ops.Lookup) and op.by == "segment" for op in program.ops),
            longest_lag=max((op.rotation.lag for op in program.ops if isinstance(op, ops.Rope)), default=0),
            media_width=max(map(_media_columns, program.ops)),
            holders={table: (group.size, group.index) for table, group in self._holders.items()},
        )
        contexts = self.plugin.context_buckets or [capacity.max_context]
        self._block_buckets = [-(-tokens // BLOCK_TOKENS) for tokens in contexts]

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        device = self.plugin.device
        try:
            with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
                yield
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None

    def _with_states_in_place(self, batch: Batch) -> Batch:
        """Copies snapshots to the slots that go on from them. A slot may be one's source and another's target."""
        pairs = [(chunk.state_source, chunk.state_slot) for chunk in batch.chunks if chunk.state_source >= 0]
        if not pairs:
            return batch
        sources, targets = upload({"pairs": np.array(pairs, np.int64)}, self.plugin.device)["pairs"].unbind(1)
        for (states,) in self._planes[RECURRENT]:
            states[targets] = states[sources]
        return replace(batch, chunks=[replace(chunk, state_source=-1) for chunk in batch.chunks])

    def _warm_up(self) -> None:
        """The largest step, all padding, so that too little memory shows now."""
        count = self._capacity.max_rows
        shape, own = self._padded(StepShape.of([Chunk([0] * count, 0, [])]))[:2]
        self._run_layers(
            self._body,
            [],
            replace(shape, longest_chunk=min(2, shape.longest_chunk)),
            own,
            self._blanks(self._body, len(own)),
        )
        if self._head.given:
            self._head.run(None, self._blanks(self._head, self._head_rows))

    @property
    def _head_rows(self) -> int:
        buckets = self.plugin.row_buckets
        return bucket_for(MAX_HEAD_ROWS, buckets) or max(buckets, default=MAX_HEAD_ROWS)

    def _blanks(self, section: _Section, num_rows: int) -> Tensors:
        plugin = self.plugin
        return {
            value.name: torch.zeros(num_rows, value.width, device=plugin.device, dtype=plugin.dtype)
            for value in section.given
        }

    def _padded(self, exact: StepShape) -> tuple[StepShape, range, bool]:
        """The shape to run, this rank's rows of it, and whether it is of the buckets."""
        plugin, context = self.plugin, self._groups.get("context")
        padded = (
            exact.padded(plugin.row_buckets, self._block_buckets)
            if plugin.pads_prompts or not exact.num_prefills
            else None
        )
        shape, (size, index) = padded or exact, (context.size, context.index) if context else (1, 0)
        count = -(-shape.num_rows // size)
        return replace(shape, num_rows=count * size), range(index * count, (index + 1) * count), padded is not None

    def _forward(self, section: _Section, chunks: list[Chunk]) -> _Body:
        shape, own, is_static = self._padded(StepShape.of(chunks))
        replay = None
        if is_static and not (replay := self._replays.get(key := (shape.has_adapters, (section, shape)))):
            padding, given = self._maker.arrays([], shape, own), self._blanks(section, len(own))
            replay = self._replays[key] = _Replay(self.plugin, partial(section.run, shape), padding, given)
        given = replay.given if replay else self._blanks(section, len(own))
        for values in given.values():
            self._groups["previous"].receive(values)
        kept, slots = self._run_layers(section, chunks, shape, own, given, replay)
        num_rows = sum(len(chunk.token_ids) for chunk in chunks)
        return _Body(kept, range(own.start, min(own.stop, num_rows)), slots if shape.has_adapters else None)

    def _outputs(self, body: _Body, rows: Sequence[int]) -> Iterator[tuple[Sequence[int], torch.Tensor]]:
        """The output for this rank's indices into `rows`, some at a time. Each is soon overwritten."""
        if "next" in self._groups:
            return
        indices = [index for index, row in enumerate(rows) if row in body.rows]
        taken = upload(
            {"rows": np.array([rows[index] - body.rows.start for index in indices], np.int64)}, self.plugin.device
        )["rows"]
        # Copies, since the head's replay may use the memory of the layers' results.
        inputs = {value.name: values[taken] for value, values in zip(self._head.given, body.kept, strict=False)}
        inputs |= {} if body.adapter_slots is None else {"adapter_slots": body.adapter_slots[taken]}
        stride, turn = (tensor.size, tensor.index) if (tensor := self._groups.get("tensor")) else (1, 0)
        for first in range(0, len(indices), self._head_rows):
            some, mine = slice(first, first + self._head_rows), slice((turn - first) % stride, None, stride)
            output = self._run_head({name: values[some] for name, values in inputs.items()})
            if indices[some][mine]:
                yield indices[some][mine], output[mine]

    def _run_layers(
        self,
        section: _Section,
        chunks: list[Chunk],
        shape: StepShape,
        own: range,
        given: Tensors,
        replay: _Replay | None = None,
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        device = self.plugin.device
        inputs = upload(self._maker.arrays(chunks, shape, own), device, replay.memory if replay else None)
        firsts = accumulate((len(chunk.token_ids) for chunk in chunks), initial=0)
        unknown = [(row, one.token_source) for row, one in zip(firsts, chunks, strict=False) if one.token_source >= 0]
        if unknown and self._latest_tokens is not None:
            rows, sources = upload({"pairs": np.array(unknown, np.int64)}, device)["pairs"].unbind(1)
            inputs["token_ids"][rows] = self._latest_tokens[sources].clamp(min=0)
        return replay.run() if replay else section.run(shape, inputs | given), inputs["adapter_slots"]

    def _run_head(self, inputs: Tensors) -> torch.Tensor:
        count = len(inputs[self._head.given[0].name])
        if not (bucket := bucket_for(count, self.plugin.row_buckets)):
            return self._head.run(None, inputs)[0]
        if not (replay := self._replays.get(key := ("adapter_slots" in inputs, bucket))):
            blanks = {name: values.new_zeros((bucket, *values.shape[1:])) for name, values in inputs.items()}
            replay = self._replays[key] = _Replay(self.plugin, partial(self._head.run, None), {}, blanks)
        for name, values in inputs.items():
            replay.given[name][:count] = values
        return replay.run()[0][:count]

    def _read_out(self, outputs: torch.Tensor, readouts: Sequence[Readout]) -> Tensors:
        """The sampler's results for every row, so that they keep their places, and the rows that are returned."""
        returned = [index for index, readout in enumerate(readouts) if readout.returns_row]
        if len(returned) == len(readouts):
            tokens = outputs.new_zeros(len(readouts), dtype=torch.int64)
            return {"tokens": tokens, "rows": outputs.to(torch.float32, copy=True)}
        tensors = sampler.read_logits(outputs, readouts, self._latest_tokens)
        if returned:
            tensors["rows"] = outputs[upload({"at": np.array(returned, np.int64)}, outputs.device)["at"]].float()
        return tensors

    def _fetch(self, tensors: Tensors) -> Callable[[], Tensors]:
        """On a GPU the copy is queued now, so that it does not wait behind the next step."""
        if self.plugin.device.type != "cuda":
            return lambda: {name: tensor.cpu() for name, tensor in tensors.items()}
        copies = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
        done: Any = torch.cuda.current_stream().record_event()
        return lambda: done.synchronize() or copies


def _media_columns(op: ops.Op) -> int:
    """How far into a row of media the op reads."""
    if isinstance(op, ops.AddMedia):
        return op.first_column + op.out.width
    return op.out.width if isinstance(op, ops.Embed | ops.Encoded) else 0


def _as_bytes(heads: torch.Tensor) -> torch.Tensor:
    return heads.flatten(2).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _to_results(tensors: Tensors, readouts: Sequence[Readout]) -> list[Result]:
    rows = iter(tensors.pop("rows").numpy() if "rows" in tensors else ())
    if all(readout.returns_row for readout in readouts):
        return list(rows)
    samples = sampler.to_samples(tensors, readouts)
    return [next(rows) if readout.returns_row else sample for readout, sample in zip(readouts, samples, strict=True)]
