"""From a config to a program."""

from collections.abc import Callable

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.models import gpt_neox, llama, qwen2, qwen3
from headrace.models.blocks import Trunk
from headrace.models.config import Fields, Shape
from headrace.program.builder import Builder
from headrace.program.program import Program

# model_type: the stem of the class names under `architectures`, and the build function.
FAMILIES: dict[str, tuple[str, Callable[[Builder, Fields], Trunk]]] = {
    "gpt_neox": ("GPTNeoX", gpt_neox.build),
    "llama": ("Llama", llama.build),
    "qwen2": ("Qwen2", qwen2.build),
    "qwen3": ("Qwen3", qwen3.build),
}


def build_program(fields: Fields) -> tuple[Program, Shape]:
    """The program whose output is the next token's logits."""
    build = _find_family(fields)
    _refuse_unimplemented(fields)
    g = Builder()
    trunk = build(g, fields)
    head = g.at(trunk.head_name)
    weight = head.weight("weight", trunk.shape.vocab, trunk.shape.hidden)
    if fields.flag("tie_word_embeddings", False):
        g.tie(trunk.embedding, weight)
    return g.finish(head.linear(trunk.hidden, weight)), trunk.shape


def _find_family(fields: Fields) -> Callable[[Builder, Fields], Trunk]:
    model_type, architectures = fields.get("model_type"), fields.get("architectures", [])
    if not isinstance(architectures, list):
        fields.check.refuse("architectures", architectures, "a list")
    for name, (stem, build) in FAMILIES.items():
        named = f"{stem}ForCausalLM".lower() in (str(architecture).lower() for architecture in architectures)
        if (model_type == name and not architectures) or (model_type in (name, None) and named):
            return build
    supported = ", ".join(f"{stem}ForCausalLM ({name})" for name, (stem, _) in FAMILIES.items())
    raise ModelError(
        f"{fields.origin} has model_type {show(model_type)} and architectures {show(architectures)}, "
        f"which Headrace does not run. Use one of {supported}."
    )


def _refuse_unimplemented(fields: Fields) -> None:
    """Fields that would change the result in any family."""
    if quantization := fields.section("quantization_config") or fields.section("compression_config"):
        raise ModelError(
            f"{fields.origin} describes a checkpoint quantised with {show(quantization.get('quant_method'))}, which "
            "Headrace cannot read. Load the original float checkpoint with quantization='int4' or 'int8'."
        )
    if not fields.flag("is_causal", True):
        fields.unsupported("is_causal", "bidirectional attention")
    if fields.get("dual_chunk_attention_config"):
        fields.unsupported("dual_chunk_attention_config", "dual chunk attention")
    if fields.get("rope_interleaved"):
        fields.unsupported("rope_interleaved", "rotating neighbouring dimensions")
    layer_types = fields.get("layer_types", [])
    if not isinstance(layer_types, list) or any(kind != "full_attention" for kind in layer_types):
        fields.unsupported("layer_types", "layers other than full_attention, such as sliding windows")
