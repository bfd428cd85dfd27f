"""The Mamba-2 layer, under the config fields that Granite has for it."""

from typing import Any

from headrace.core.weight import Axis
from headrace.models.blocks import interleaved_rows, linear, linear_rows
from headrace.models.config import MAX_HEAD_DIM, MAX_HEADS, Fields
from headrace.program.builder import Builder
from headrace.program.ops import Activation, Value
from headrace.weights.gguf.architecture import Settings

MAMBA2_GGUF_NAMES = {
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
}
_NO_LIMITS = ([0, float("inf")], [0, {"__float__": "Infinity"}])  # as transformers 4 and 5 write it


def mamba2(g: Builder, x: Value, fields: Fields, activation: Activation, eps: float) -> Value:
    hidden, heads = Axis("hidden", x.width), Axis("gates", fields.size("mamba_n_heads", 128, high=MAX_HEADS))
    inner = Axis("values", int(fields.check.number("mamba_expand", fields.get("mamba_expand", 2), 1, 64) * x.width))
    num_groups, state_size = fields.size("mamba_n_groups", 1), fields.size("mamba_d_state", 256, high=MAX_HEAD_DIM)
    if inner.size % heads.size or fields.get("mamba_d_head", "auto") not in ("auto", inner.size // heads.size):
        fields.check.refuse("mamba_n_heads", heads.size, f"{inner.size} channels divided by mamba_d_head")
    if heads.size % num_groups:
        fields.check.refuse("mamba_n_groups", num_groups, f"a divisor of mamba_n_heads, {heads.size}")
    if fields.get("time_step_limit", _NO_LIMITS[0]) not in _NO_LIMITS:
        fields.unsupported("time_step_limit", "bounds on a Mamba layer's step")

    widths, has_bias = (
        [inner.size, num_groups * state_size, num_groups * state_size],
        fields.flag("mamba_proj_bias", False),
    )
    parts = interleaved_rows(1, [inner.size, *widths, heads.size])
    gate, *streams, steps = linear_rows(g.at("in_proj"), x, parts, hidden, bias=has_bias)
    channels, taps = Axis("channels", sum(widths)), Axis("taps", fields.size("mamba_d_conv", 4, high=16))
    kernel, bias = g.weight("conv1d.weight", channels, Axis("one", 1), taps), g.weight("conv1d.bias", channels)
    has_conv_bias = fields.flag("mamba_conv_bias", True)
    values, b, c = (
        g.act(g.causal_conv(stream, kernel.take(rows), bias.take(rows) if has_conv_bias else None), activation)
        for stream, rows in zip(streams, interleaved_rows(1, widths), strict=True)
    )
    log_rates, step_bias, skip = (g.weight(name, heads) for name in ("A_log", "dt_bias", "D"))
    mixed = g.state_space(
        c, b, values, steps, state_size=state_size, log_rates=log_rates, gate_bias=step_bias, skip=skip
    )
    gated = g.mul(mixed, g.act(gate, "silu"))
    normed = g.norm(gated, g.weight("norm.weight", inner), eps=eps, size=inner.size // num_groups)
    return linear(g.at("out_proj"), normed, hidden, inner, bias=has_bias)


def mamba2_gguf_config(settings: Settings) -> dict[str, Any]:
    return {
        "mamba_n_heads": settings.size("ssm.time_step_rank"),
        "mamba_n_groups": settings.size("ssm.group_count"),
        "mamba_d_state": settings.size("ssm.state_size"),
        "mamba_d_conv": settings.size("ssm.conv_kernel"),
        "mamba_expand": settings.size("ssm.inner_size") / settings.size("embedding_length"),
        "mamba_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in settings.tensors),
        "mamba_proj_bias": any(name.endswith("ssm_in.bias") for name in settings.tensors),
    }
