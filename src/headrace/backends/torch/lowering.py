"""Turns groups of ops into calls of a plug-in's methods."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from headrace.backends.constants import factors_of, taps_of
from headrace.backends.protocol import Capacity
from headrace.backends.torch import attention, elementwise, indexer, split_attention
from headrace.backends.torch.adapters import Adapting
from headrace.backends.torch.attention import AttentionLayer
from headrace.backends.torch.caches import Caches
from headrace.backends.torch.collectives import Collective
from headrace.backends.torch.fusion import Fused
from headrace.backends.torch.grouping import Grouping
from headrace.backends.torch.plugin import TorchPlugin, can_attend
from headrace.backends.torch.step import Run, Step
from headrace.backends.torch.weights import WeightLoader, angles
from headrace.program import ops
from headrace.program.ops import Value
from headrace.program.program import Program

Function = Callable[..., Tensor | Sequence[Tensor]]  # of a Run and the inputs


@dataclass(frozen=True)
class Node:
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    function: Function


class Lowering:
    """Its functions keep no reference to it, and so none to the checkpoint.

    A plug-in's method is never given a feature that is younger than the method, since it would ignore that in silence.
    Such a feature gets a new method, or runs in plain torch.
    """

    def __init__(
        self,
        plugin: TorchPlugin,
        program: Program,
        weights: WeightLoader,
        capacity: Capacity,
        groups: Mapping[str, Collective],
    ) -> None:
        self._plugin, self._weights, self._capacity, self._groups = plugin, weights, capacity, groups
        self._adapting = Adapting(plugin, capacity.num_adapters)
        self.caches = Caches(program, capacity, plugin.device)
        # Of each cache group whose blocks are dealt.
        self.holders = {group: groups.get("sequence") or groups["tensor"] for group in program.num_holders}
        self._encoder_side = program.encoder_side
        self._stored: set[Value] = set()  # the keys that an earlier op has cached
        # A plug-in may lay a cache out as it likes, so it must have all of a cache's readers or none.
        self._plain_keys = {op.k for op in program.ops if isinstance(op, ops.Attention) and not can_attend(plugin, op)}

    def nodes(self, fused: Fused) -> tuple[list[Node], list[Node]]:
        """Those that run on an encoder's rows, and those that run on tokens."""
        op = fused.ops[-1]
        if isinstance(op, ops.Attention) and op.k in self._encoder_side:
            store, attend = self._attention(op)
            return [Node([op.k, op.v], [], store)], [Node([op.q], [op.out], attend)]
        return ([self._node(fused)], []) if op.out in self._encoder_side else ([], [self._node(fused)])

    def _node(self, fused: Fused) -> Node:
        plugin, last = self._plugin, fused.ops[-1]
        match fused.ops:
            case [ops.Linear() as first, *_]:
                linears = [op for op in fused.ops if isinstance(op, ops.Linear)]
                return Node([first.x], [op.out for op in linears], self._linears(linears))
            case [ops.Add() as add, ops.Norm() as norm]:
                settings = self._norm_settings(norm)
                return Node(add.inputs, [add.out, norm.out], lambda _, a, b: plugin.add_norm(a, b, *settings))
            case [ops.Act() as act, ops.Mul() as mul]:
                return Node([act.x, mul.b], [mul.out], lambda _, gate, up: plugin.gated_activation(gate, up, act.kind))
            case [ops.Rope() as q, ops.Rope() as k, ops.Attention() as op]:
                (layer, table), angles_of = self._layer(op), self._angles(q.rotation)

                def attend(run: Run, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                    step = run.steps[table]
                    return plugin.attention([plugin.rope_cache(q, k, v, angles_of(run), layer, step)], layer, step)

                return Node([q.x, k.x, op.v], [op.out], attend)
        return Node(last.inputs, [last.out], self._function(last))

    def _function(self, op: ops.Op) -> Function:
        plugin, groups = self._plugin, self._groups
        match op:
            case ops.Embed():
                return self._embed(op)
            case ops.Lookup():
                return self._lookup(op)
            case ops.Input():
                return lambda run: run.step.inputs.narrow(1, op.first_column, op.out.width).to(plugin.dtype)
            case ops.Encoded():
                return lambda run: run.step.media.narrow(1, 0, op.out.width).to(plugin.dtype)
            case ops.AddMedia():
                return lambda run, x: _add_media(x, run.step.media, op.first_column)
            case ops.Norm():
                return self._norm(op)
            case ops.Act():
                activate = elementwise.ACTIVATIONS.get(op.kind, lambda x: plugin.activation(x, op.kind))
                return lambda _, x: activate(x)
            case ops.Add():
                return lambda _, a, b: a + b
            case ops.Mul():
                return lambda _, a, b: elementwise.multiply(a, b)
            case ops.Affine():
                factors = torch.from_numpy(factors_of(op, self._weights.array)).to(plugin.device)
                bias = self._weights.vector(op.bias)
                return lambda _, x: elementwise.affine(x, factors, bias)
            case ops.SoftCap():
                return lambda _, x: elementwise.soft_cap(x, op.cap)
            case ops.Clip():
                low, high = self._weights.array(op.bounds).tolist()
                return lambda _, x: x.float().clamp(low, high).to(x.dtype)
            case ops.Columns():
                return lambda _, x: x.narrow(1, op.first, op.out.width)
            case ops.Repeat():
                return lambda _, x: x.repeat(1, op.out.width // op.x.width)
            case ops.SumRuns():
                return lambda _, x: x.unflatten(1, (op.out.width, -1)).sum(2)
            case ops.AddParts():
                return lambda _, x: x.unflatten(1, (-1, op.out.width)).sum(1)
            case ops.Rope():
                angles_of = self._angles(op.rotation)
                return lambda run, x: plugin.rope(x, angles_of(run), op.head_dim)
            case ops.LengthScale():
                return lambda run, x: (x * _length_factors(op, run.step)).to(x.dtype)
            case ops.Attention():
                store, attend = self._attention(op)

                def store_and_attend(run: Run, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Tensor:
                    store(run, k, v)
                    return attend(run, q, *others)

                return store_and_attend
            case ops.Indexer():
                return self._indexer(op)
            case ops.Experts():
                return self._experts(op)
            case ops.CausalConv() | ops.Recurrence():
                recur = self._convolution(op) if isinstance(op, ops.CausalConv) else self._recurrence(op)
                context = groups.get("context")
                return lambda run, *inputs: recur(run, *inputs).narrow(
                    0, run.num_rows * (context.index if context else 0), run.num_rows
                )
            case ops.GatherColumns():
                nothing = torch.empty(0, device=plugin.device, dtype=plugin.dtype)
                return lambda run, x=None: groups["tensor"].gather_columns(
                    nothing.view(run.num_rows, 0) if x is None else x, op.bounds
                )
            case ops.GatherRows():
                return lambda _, x: torch.cat(groups["context"].gather(x))
        raise NotImplementedError(f"The torch back end has no {type(op).__name__} op.")

    def _embed(self, op: ops.Embed) -> Function:
        plugin, adapting, tensor = self._plugin, self._adapting, self._groups.get("tensor")
        table, adapters = (
            self._weights.matrix([op.table], "embedding"),
            self._weights.adapters(op.module, op.table, is_table=True),
        )
        first, count = op.table.row_ranges[0].start, op.table.shape[0]

        def embed(run: Run) -> Tensor:
            step, wanted = run.step, run.step.token_ids - first
            tokens = wanted.clamp(0, count - 1)
            x = adapting.embedding(run, adapters, tokens, plugin.embed(table, tokens, op.out.width))
            if tensor and op.token_bounds:
                x = tensor.sum(x.masked_fill((tokens != wanted)[:, None], 0))
            x = x if op.scale == 1 else x * op.scale
            for given, is_given in ((step.embeddings, step.is_embedded), (step.media, step.is_media)):
                if given is not None and is_given is not None:
                    x = torch.where(is_given[:, None] > 0, given[:, : op.out.width].to(x.dtype), x)
            return x

        return embed

    def _lookup(self, op: ops.Lookup) -> Function:
        plugin, table = self._plugin, self._weights.matrix([op.table], "embedding")
        keys = {"token": "token_ids", "position": "positions", "segment": "segments"}[op.by]
        # With a negative offset, padding would lie before the table.
        return lambda run: plugin.embed(table, (getattr(run.step, keys) + op.offset).clamp(min=0), op.out.width)

    def _linears(self, linears: Sequence[ops.Linear]) -> Function:
        plugin, adapting, weights = self._plugin, self._adapting, self._weights
        matrix, bias = weights.matrix([op.weight for op in linears], "matrix"), None
        if names := [op.bias.name for op in linears if op.bias]:
            biases = [weights.floats(op.bias) if op.bias else torch.zeros(op.out.width) for op in linears]
            bias = weights.place(torch.cat(biases), "bias", "+".join(dict.fromkeys(names)))
        tables, widths = [weights.adapters(op.module, op.weight) for op in linears], [op.out.width for op in linears]

        def multiply(run: Run, x: Tensor) -> Sequence[Tensor]:
            parts = zip(tables, plugin.linear(x, matrix, bias).split(widths, 1), strict=True)
            return [adapting.linear(run, table, x, part) for table, part in parts]

        return multiply

    def _experts(self, op: ops.Experts) -> Function:
        plugin, adapting, tensor = self._plugin, self._adapting, self._groups.get("tensor")
        parts = [
            (self._weights.matrix([one], "experts"), self._weights.adapters(module, one))
            for module, one in op.modules.items()
        ]
        first, count = op.gate.row_ranges[0].start, op.gate.shape[0]
        # The row of zeros is for the picks that another rank serves.
        biases = [
            functional.pad(self._weights.vector(bias), (0, 0, 0, 1)) if bias else None for bias in op.biases.values()
        ]
        scales = self._weights.vector(op.scales)

        def route(run: Run, x: Tensor, logits: Tensor) -> Tensor:
            shares, experts = (
                one[:, : op.top_k] for one in logits.float().softmax(1).sort(dim=1, descending=True, stable=True)
            )
            shares = shares / shares.sum(1, keepdim=True) if op.normalize else shares
            shares = shares if scales is None else shares * scales[experts]
            picks = Grouping.of(experts.flatten() - first, count)
            adapted = (
                adapting.of_picks(run, picks, count, op.top_k)
                if any(table.up is not None for _, table in parts)
                else None
            )

            def project(index: int, rows: Tensor) -> Tensor:
                (matrices, table), bias = parts[index], biases[index]
                product = adapting.add(table, rows, plugin.grouped_linear(rows, matrices, picks), adapted)
                return product if bias is None else (product + bias[picks.groups]).to(product.dtype)

            rows = x.repeat_interleave(op.top_k, 0)
            inner = _gated(plugin, op, project(0, rows), project(1, rows))
            inner = tensor.gather_columns(inner, op.inner_bounds) if tensor and op.inner_bounds else inner
            mixed = (project(2, inner).unflatten(0, shares.shape) * shares[..., None]).sum(1)
            return (tensor.sum(mixed) if tensor and op.expert_bounds else mixed).to(x.dtype)

        return route

    def _convolution(self, op: ops.CausalConv) -> Callable[..., Tensor]:
        plugin, states = self._plugin, self.caches.earlier_inputs(op)
        taps = torch.from_numpy(taps_of(op, self._weights.array))
        kernel = self._weights.place(taps.T, "recurrent", (op.kernel or op.out).name)
        return lambda run, x: plugin.causal_conv(x, kernel, states, run.step)

    def _recurrence(self, op: ops.Recurrence) -> Callable[..., Tensor]:
        plugin, weights, states = self._plugin, self._weights, self.caches.states(op)
        log_rates, biases, *skips = (weights.place(weights.floats(one), "recurrent", one.name) for one in op.weights)
        rates = -log_rates.float().exp()

        def recur(run: Run, q: Tensor, k: Tensor, v: Tensor, decay_gates: Tensor, *write_gates: Tensor) -> Tensor:
            steps = functional.softplus(decay_gates.float() + biases)
            decays = (rates * steps).exp()
            if isinstance(op, ops.GatedDelta):
                return plugin.gated_delta(q, k, v, decays, write_gates[0].float().sigmoid(), states, run.step)
            scanned = plugin.state_space(q, k, v, decays.float(), steps.float(), states, run.step)
            return (scanned + elementwise.multiply(v, skips[0][None])).to(v.dtype)

        return recur

    def _norm(self, op: ops.Norm) -> Function:
        plugin, weights = self._plugin, self._weights
        if not op.weight or op.weight.shape[0] == op.size:
            settings = self._norm_settings(op)
            return lambda _, x: plugin.norm(x, *settings)
        # A plug-in takes the weight's length for a run's, so a row-wide weight is applied after it.
        settings = self._norm_settings(replace(op, weight=None, offset=1.0, bias=None))
        factors, bias = weights.floats(op.weight).to(plugin.device) + op.offset, weights.vector(op.bias)
        return lambda _, x: elementwise.affine(plugin.norm(x, *settings), factors, bias)

    def _norm_settings(self, op: ops.Norm) -> tuple[Any, Any, float, bool]:
        weights = self._weights
        stored, name = (weights.floats(op.weight), op.weight.name) if op.weight else (torch.zeros(op.size), op.out.name)
        bias = weights.place(weights.floats(op.bias), "norm", op.bias.name) if op.bias else None
        return weights.place(stored + op.offset, "norm", name), bias, op.eps, op.centered

    def _attention(self, op: ops.Attention) -> tuple[Function, Callable[..., Tensor]]:
        """A function that stores its keys and values, and one that attends."""
        plugin, (layer, table) = self._plugin, self._layer(op)
        is_plain, stores = op.k in self._plain_keys, op.k not in self._stored
        self._stored.add(op.k)
        holders = self.holders.get(op.cache_group)

        def store(run: Run, k: Tensor, v: Tensor) -> list[Tensor]:
            if stores:
                (attention.store if is_plain else plugin.cache)(k, v, layer, run.steps[table])
            return []

        def attend(run: Run, *inputs: Tensor) -> Tensor:
            if holders:
                return split_attention.attend(inputs, layer, run.steps[table], holders, op.head_bounds)
            return (attention.attend if is_plain else plugin.attention)(list(inputs), layer, run.steps[table])

        return store, attend

    def _layer(self, op: ops.Attention) -> tuple[AttentionLayer, int]:
        """With the index of its block table."""
        (keys, values), sinks = self.caches.keys_and_values(op), self._weights.vector(op.sinks)
        layer = AttentionLayer(keys, values, op.head_dim, op.scale, cap=op.cap, sinks=sinks, **vars(op.visibility))
        return replace(layer, is_dealt=bool(op.head_bounds)), self._capacity.table_of(op.cache_group)

    def _indexer(self, op: ops.Indexer) -> Function:
        keys, table = self.caches.pool_keys(op), self._capacity.table_of(op.cache_group)
        holders = self.holders.get(op.cache_group)
        choose_pools = partial(indexer.choose, holders=holders) if holders else self._plugin.choose_pools

        def choose(run: Run, q: Tensor, k: Tensor) -> Tensor:
            indexer.store(k, keys, run.steps[table])
            return choose_pools(q, keys, op.out.width, run.steps[table])

        return choose

    def _angles(self, rotation: ops.Rotation) -> Callable[[Run], Tensor]:
        table, device = self._weights.rope_table(rotation), self._plugin.device
        usual = torch.tensor(rotation.frequencies, device=device, dtype=torch.float32)
        axes = torch.tensor(rotation.axes or [0] * len(usual), device=device)

        def make(step: Step) -> Tensor:
            if step.coordinates is None or step.earlier_coordinates is None or step.frequencies is None:
                return table[(step.positions - rotation.lag).clamp(min=0) if rotation.lag else step.positions]
            coordinates = step.earlier_coordinates[:, rotation.lag - 1] if rotation.lag else step.coordinates
            fits = step.frequencies.shape[1] == len(usual)  # a model's rotations may differ in width
            frequencies = torch.where(step.frequencies < 0, usual, step.frequencies) if fits else usual
            return angles(rotation, coordinates[:, axes], frequencies, torch.float32).to(table.dtype)

        return lambda run: run.once(id(table), lambda: make(run.step))


def _add_media(x: Tensor, media: Tensor | None, first_column: int) -> Tensor:
    return x if media is None else (x + media.narrow(1, first_column, x.shape[1])).to(x.dtype)


def _gated(plugin: TorchPlugin, op: ops.Experts, gate: Tensor, up: Tensor) -> Tensor:
    if op.clamp:
        return elementwise.clamped_gate(gate, up, op.clamp)
    if op.activation in elementwise.ACTIVATIONS:
        return elementwise.ACTIVATIONS[op.activation](gate) * up
    return plugin.gated_activation(gate, up, op.activation)


def _length_factors(op: ops.LengthScale, step: Step) -> Tensor:
    if op.beta:
        return (1 + op.beta * (step.positions // op.trained_length).log1p())[:, None]
    lengths = step.positions + 1
    if op.dual_chunk:
        factors = 1 + (torch.maximum(lengths, step.prompt_lengths[step.sequences]) / op.trained_length).log() / 10
    else:
        factors = lengths.log() / math.log(op.trained_length)
    return factors.clamp(min=1)[:, None]
