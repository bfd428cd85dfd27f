"""Turns groups of ops into calls of a plug-in's methods."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headrace.backends.protocol import Capacity
from headrace.backends.torch.adapters import Adapting
from headrace.backends.torch.attention import AttentionLayer, CachePlane
from headrace.backends.torch.collectives import Collective
from headrace.backends.torch.fusion import Fused
from headrace.backends.torch.grouping import Grouping
from headrace.backends.torch.plugin import TorchPlugin
from headrace.backends.torch.step import Run, Step
from headrace.backends.torch.weights import WeightLoader, angles
from headrace.core.cache_groups import RECURRENT, CacheGroup
from headrace.program import ops
from headrace.program.ops import Value

Function = Callable[..., Tensor | Sequence[Tensor]]  # of a Run and the inputs


@dataclass(frozen=True)
class Node:
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    function: Function


class Lowering:
    """Its functions keep no reference to it, and so none to the checkpoint."""

    def __init__(
        self, plugin: TorchPlugin, weights: WeightLoader, capacity: Capacity, groups: Mapping[str, Collective]
    ) -> None:
        self._plugin, self._weights, self._capacity, self._groups = plugin, weights, capacity, groups
        self._adapting = Adapting(plugin, capacity.num_adapters)
        self.blocks: list[list[Tensor]] = [[] for _ in capacity.num_blocks]  # by table, its layers' caches
        # Each op's cache, as views that begin [block or state, head or channel].
        self.planes: defaultdict[CacheGroup, list[list[Tensor]]] = defaultdict(list)

    def node(self, fused: Fused) -> Node:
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
            case ops.Norm():
                settings = self._norm_settings(op)
                return lambda _, x: plugin.norm(x, *settings)
            case ops.Act():
                return lambda _, x: plugin.activation(x, op.kind)
            case ops.Add():
                return lambda _, a, b: a + b
            case ops.Mul():
                return lambda _, a, b: a * b
            case ops.Rope():
                angles_of = self._angles(op.rotation)
                return lambda run, x: plugin.rope(x, angles_of(run), op.head_dim)
            case ops.LengthScale():
                return lambda run, x: (x * _length_factors(op, run.step)).to(x.dtype)
            case ops.Attention():
                layer, table = self._layer(op)

                def attend(run: Run, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Tensor:
                    plugin.cache(k, v, layer, run.steps[table])
                    return plugin.attention([q, *others], layer, run.steps[table])

                return attend
            case ops.Experts():
                return self._experts(op)
            case ops.CausalConv() | ops.GatedDelta():
                recur, context = self._recurrent(op), groups.get("context")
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
            if step.embeddings is None or step.is_embedded is None:
                return x
            return torch.where(step.is_embedded[:, None] > 0, step.embeddings.to(x.dtype), x)

        return embed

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

        def route(run: Run, x: Tensor, logits: Tensor) -> Tensor:
            shares, experts = (
                one[:, : op.top_k] for one in logits.float().softmax(1).sort(dim=1, descending=True, stable=True)
            )
            shares = shares / shares.sum(1, keepdim=True) if op.normalize else shares
            picks = Grouping.of(experts.flatten() - first, count)
            adapted = (
                adapting.of_picks(run, picks, count, op.top_k)
                if any(table.up is not None for _, table in parts)
                else None
            )

            def project(index: int, rows: Tensor) -> Tensor:
                return adapting.add(parts[index][1], rows, plugin.grouped_linear(rows, parts[index][0], picks), adapted)

            rows = x.repeat_interleave(op.top_k, 0)
            inner = plugin.gated_activation(project(0, rows), project(1, rows), op.activation)
            inner = tensor.gather_columns(inner, op.inner_bounds) if tensor and op.inner_bounds else inner
            mixed = (project(2, inner).unflatten(0, shares.shape) * shares[..., None]).sum(1)
            return (tensor.sum(mixed) if tensor and op.expert_bounds else mixed).to(x.dtype)

        return route

    def _recurrent(self, op: ops.CausalConv | ops.GatedDelta) -> Callable[..., Tensor]:
        plugin, weights, num_slots = self._plugin, self._weights, self._capacity.num_states + 1
        if isinstance(op, ops.CausalConv):
            assert op.kernel
            kernel = weights.place(weights.floats(op.kernel)[:, 0].T, "recurrent", op.kernel.name)
            states = torch.empty(
                (num_slots, op.kernel.shape[2] - 1, op.x.width), device=plugin.device, dtype=torch.float32
            )
            self.planes[RECURRENT].append([states.transpose(1, 2)])
            return lambda run, x: plugin.causal_conv(x, kernel, states, run.step)
        num_heads = op.decay_gates.width
        states = torch.empty(
            (num_slots, num_heads, op.key_dim, op.v.width // num_heads), device=plugin.device, dtype=torch.float32
        )
        self.planes[RECURRENT].append([states])
        log_rates, biases = (weights.place(weights.floats(one), "recurrent", one.name) for one in op.weights)

        def recur(run: Run, q: Tensor, k: Tensor, v: Tensor, decay_gates: Tensor, write_gates: Tensor) -> Tensor:
            decays = (-log_rates.float().exp() * torch.nn.functional.softplus(decay_gates.float() + biases)).exp()
            return plugin.gated_delta(q, k, v, decays, write_gates.float().sigmoid(), states, run.step)

        return recur

    def _norm_settings(self, op: ops.Norm) -> tuple[Any, Any, float, bool]:
        weights = self._weights
        stored, name = (weights.floats(op.weight), op.weight.name) if op.weight else (torch.zeros(op.size), op.out.name)
        bias = weights.place(weights.floats(op.bias), "norm", op.bias.name) if op.bias else None
        return weights.place(stored + op.offset, "norm", name), bias, op.eps, op.centered

    def _layer(self, op: ops.Attention) -> tuple[AttentionLayer, int]:
        """With the index of its block table. Its cache ends with the spare block and the block of zeros."""
        table = self._capacity.table_of(op.cache_group)
        sizes = self._capacity.num_blocks[op.cache_group] + 2, op.k.width // op.head_dim, op.head_dim
        keys, values = (CachePlane(format, *sizes, self._plugin.device) for format in (op.keys, op.values))
        stored = [*keys.blocks(), *values.blocks()]
        for blocks in stored:
            blocks[-1] = 0
        self.blocks[table] += stored
        self.planes[op.cache_group].append([blocks.transpose(1, 2) for blocks in stored])
        return AttentionLayer(keys, values, op.head_dim, op.scale, **vars(op.visibility)), table

    def _angles(self, rotation: ops.Rotation) -> Callable[[Run], Tensor]:
        table, device = self._weights.rope_table(rotation), self._plugin.device
        usual = torch.tensor(rotation.frequencies, device=device, dtype=torch.float32)
        axes = torch.tensor(rotation.axes or [0] * len(usual), device=device)

        def make(step: Step) -> Tensor:
            if step.coordinates is None or step.frequencies is None:
                return table[step.positions]
            frequencies = torch.where(step.frequencies < 0, usual, step.frequencies)
            return angles(rotation, step.coordinates[:, axes], frequencies, torch.float32).to(table.dtype)

        return lambda run: run.once(id(table), lambda: make(run.step))


def _length_factors(op: ops.LengthScale, step: Step) -> Tensor:
    lengths = step.positions + 1
    if op.dual_chunk:
        factors = 1 + (torch.maximum(lengths, step.prompt_lengths[step.sequences]) / op.trained_length).log() / 10
    else:
        factors = lengths.log() / math.log(op.trained_length)
    return factors.clamp(min=1)[:, None]
