"""What each rank of a split would hold and exchange, from the config alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.backends.choice import choose_backend
from headrace.core import resources
from headrace.core.batch import BLOCK_TOKENS
from headrace.core.errors import ModelError
from headrace.core.weight import FloatFormat, Quantized, StoredFormat
from headrace.engine.drafting import open_draft_model
from headrace.engine.memory import Tenancy
from headrace.loading.match_tensors import bind, bind_ties
from headrace.loading.model import Model
from headrace.loading.precision import apply_precision
from headrace.loading.prepare import declared_dtype
from headrace.loading.readers import Folder
from headrace.parallel.dealing import deal_groups
from headrace.parallel.layout import Layout
from headrace.parallel.sequence import dealt_groups
from headrace.parallel.shares import split, stage_layers, work_of
from headrace.program import ops
from headrace.program.passes import take_rows_early
from headrace.program.program import Program
from headrace.weights.dummy import DummyWeights

_UNBALANCED = 1.1  # the busiest rank's work over the mean


@dataclass(frozen=True)
class RankPlan:
    layers: range
    query_heads: range
    kv_heads: range
    experts: range  # whole, or a slice of each
    weight_bytes: int
    kv_cache_bytes_per_token: int
    kv_cache_tokens: int  # 0 if the weights do not fit
    kv_cache_bytes: int  # for that many
    bytes_per_token: int  # that it receives, with activations as float32


@dataclass(frozen=True)
class SplitPlan:
    ranks: list[RankPlan]  # of each replica
    num_replicas: int
    hints: list[str]


def plan_split(model: Model, rank_memory: int | None) -> SplitPlan:
    """Without `rank_memory` in bytes, all ranks share what this machine has free. So do replicas, unless on Ray."""
    num_replicas = model.options.data_parallel_size
    own_memory = resources.available_memory() // (1 if model.options.has_replicas_on_ray else num_replicas)
    layout, program = Layout.of(model.options, model.program), _estimated_program(model)
    shares, stages = split(program, layout), stage_layers(program, layout)
    weight_bytes, shape = choose_backend(model.options).weight_bytes, model.shape
    hosts = [(rank_memory, [share]) for share in shares] if rank_memory else [(own_memory, shares)]
    hints = list(_hints(model, layout, shares))
    if model.options.has_replicas_on_ray and not rank_memory:
        hints.append("Each replica is taken to have a host like this one. --memory-gb plans for other machines.")
    draft = open_draft_model(model)
    tenancies = [
        Tenancy(*hosts[0], weight_bytes, _estimated_program(draft) if draft else None),
        *(Tenancy(*host, weight_bytes) for host in hosts[1:]),
    ]
    try:
        cache_tokens = BLOCK_TOKENS * min(tenancy.size_caches(model)[0] for tenancy in tenancies)
    except ModelError as error:
        cache_tokens = 0
        hints.append(f"{error} --memory-gb plans for other machines.")
    group = shape.num_heads // shape.num_kv_heads
    heads, ranks = deal_groups([group] * shape.num_kv_heads, layout.tensor_size), []
    for rank, share in enumerate(shares):
        stage, _, index = layout.place(rank)
        ranks.append(
            RankPlan(
                stages[stage],
                heads[index],
                range(heads[index].start // group, -(-heads[index].stop // group)),
                next((op.gate.row_ranges[0] for op in share.ops if isinstance(op, ops.Experts)), range(0)),
                sum(map(weight_bytes, share.weights)),
                share.cache_bytes_per_token,
                cache_tokens,
                cache_tokens * share.cache_bytes_per_token,
                int(4 * sum(_received(op, index, layout) for op in share.ops) / layout.context_size),
            )
        )
    return SplitPlan(ranks, num_replicas, hints)


class _Declared(DummyWeights):
    """The formats that a config implies: its quantization_config is taken to cover the layers' projections."""

    def __init__(self, dtype: FloatFormat, settings: Mapping[str, Any], program: Program) -> None:
        super().__init__(dtype)
        groups = settings.get("config_groups")
        schemes = (
            [one.get("weights") for one in groups.values() if isinstance(one, dict)] if isinstance(groups, dict) else []
        )
        given = next((scheme for scheme in schemes if isinstance(scheme, dict)), settings)
        is_narrow = given.get("bits", given.get("w_bit", given.get("num_bits"))) == 4
        span = given.get("group_size")
        self._quantized = Quantized("int4" if is_narrow else "int8", span=span if span in (32, 64) else 128)
        matrices = [weight for weight in program.weights if weight.is_matrix and not weight.decides]
        self._names = {weight.name for weight in matrices if settings and weight.axes[0].name != "vocab"}

    def stored_format(self, name: str) -> StoredFormat:
        return self._quantized if name in self._names else super().stored_format(name)


def _estimated_program(model: Model) -> Program:
    if not isinstance(model.origin, Folder):  # a GGUF file's header has every format
        checkpoint = model.open_checkpoint()
        program = bind(model.program, checkpoint, model.family.other_tensor_names)
        return take_rows_early(apply_precision(program, checkpoint, model.options))
    source = _Declared(declared_dtype(model), model.fields.section("quantization_config"), model.program)
    return take_rows_early(apply_precision(bind_ties(model.program), source, model.options))


def _received(op: ops.Op, index: int, layout: Layout) -> float:
    """The values for one row of this rank's, on average."""

    def others(bounds: ops.Bounds) -> float:
        return bounds[-1] - (bounds[index + 1] - bounds[index]) if bounds else 0

    match op:
        case ops.GatherColumns():
            return others(op.bounds)
        case ops.GatherRows():
            return op.out.width * (layout.context_size - 1)
        case ops.Attention() if op.head_bounds:  # the others' queries, and their results for one span
            return (
                op.head_dim * op.head_bounds[-1]
                - op.q.width
                + (op.head_dim + 2) * op.head_bounds[-1] * (1 - 1 / op.num_holders)
            )
        case ops.Receive():
            return op.out.width
        case ops.Embed() if op.token_bounds:
            return op.out.width * others(op.token_bounds) / op.token_bounds[-1]
        case ops.Experts():
            return op.top_k * (others(op.inner_bounds) + op.out.width * others(op.expert_bounds) / op.logits.width)
    return 0


def _hints(model: Model, layout: Layout, shares: Sequence[Program]) -> Iterator[str]:
    def excess(amounts: Sequence[float]) -> float:
        return max(amounts) * len(amounts) / sum(amounts)

    def head_counts(size: int) -> list[int]:
        return list(map(len, deal_groups([shape.num_heads // shape.num_kv_heads] * shape.num_kv_heads, size)))

    shape, size = model.shape, layout.tensor_size
    if excess(counts := head_counts(size)) > _UNBALANCED:
        even = [other for other in range(1, shape.num_heads + 1) if excess(head_counts(other)) <= _UNBALANCED]
        nearest = max(other for other in even if other < size), min(other for other in even if other > size)
        yield (
            f"The ranks have {min(counts)} to {max(counts)} query heads, and all wait for the busiest. "
            f"tensor_parallel_size {nearest[0]} or {nearest[1]} deals them evenly."
        )
    yield from _cache_hints(model, layout)
    experts = [op.logits.width for op in model.program.ops if isinstance(op, ops.Experts)]
    if layout.deals_experts and not (experts and size > 1):
        yield "enable_expert_parallel changes nothing without experts and a tensor_parallel_size above 1."
    elif layout.deals_experts and excess([len(run) for run in deal_groups([1] * experts[0], size)]) > _UNBALANCED:
        yield f"{experts[0]} experts do not go evenly into {size} ranks. Without enable_expert_parallel each is sliced."
    work = [work_of(share.ops) for share in shares[:: layout.stage_size]]
    if (most := excess(work)) > _UNBALANCED:
        yield (
            f"Stage {work.index(max(work))} has {most:.1f} times the mean work, and sets the pace. "
            "Use fewer stages, or another pipeline_layer_partition."
        )


def _cache_hints(model: Model, layout: Layout) -> Iterator[str]:
    size, num_kv_heads, program = layout.tensor_size, model.shape.num_kv_heads, model.program
    dealt = layout.num_holders(program)
    if size > num_kv_heads * (layout.sequence_size if dealt else 1):
        larger = (other for other in range(size, layout.sequence_size, -1) if dealt_groups(program, size, other))
        remedy = f" decode_context_parallel_size {best} splits it instead." if (best := next(larger, 0)) else ""
        yield f"There are {num_kv_heads} KV heads, so several ranks keep a copy of each one's cache.{remedy}"
    if dealt:
        yield (
            "What a rank receives for a token is counted for 128 tokens of context. "
            "Each further 128 add their partial results."
        )
