"""Gemma 3 and EmbeddingGemma: Gemma 2 with normalised queries and keys, and with a rotation for each kind of layer."""

from dataclasses import replace
from typing import Any

from headrace.models import gemma2
from headrace.models.config import Fields
from headrace.models.decoder import Decoder
from headrace.models.family import Family
from headrace.models.gemma2 import Gemma2
from headrace.models.rope import Rotary, Scores, read_rotary, rope_settings
from headrace.program.builder import Builder
from headrace.program.ops import Visibility
from headrace.weights.gguf.architecture import Settings

IMAGE_TOKENS = 256


class Gemma3(Gemma2):
    qk_norm = True
    defaults = Gemma2.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "final_logit_softcapping": None,
    }

    def default_kind(self, index: int) -> str:
        return "sliding_attention" if (index + 1) % self.fields.size("sliding_window_pattern", 6) else "full_attention"

    @property
    def is_bidirectional(self) -> bool:
        return self.fields.flag("use_bidirectional_attention", False)

    def read_rotary(self) -> Rotary:
        rotary = self.rotary_of_kind("full_attention", self.shape.head_dim)
        if not self.is_bidirectional:
            return rotary
        # Its windows reach half their size each way. They are not implemented, so a text must fit in that half.
        return replace(rotary, context_length=min(rotary.context_length, self.fields.size("sliding_window") // 2 + 1))

    def rotary_of(self, index: int) -> Rotary:
        return self.rotary_of_kind(self.kinds[index], self.shape.head_dim)

    def rotary_of_kind(self, kind: str, head_dim: int) -> Rotary:
        """A setting that stands outside the kinds' own sections is for the layers that see every key."""
        rope, is_full = rope_settings(self.fields), kind == "full_attention"
        outside = {name: value for name, value in rope.values.items() if is_full and name not in self.layer_kinds}
        if "type" in outside:
            outside.setdefault("rope_type", outside["type"])
        rope = Fields({**rope.section(kind), **outside}, rope.origin)
        rotary = read_rotary(
            self.fields, head_dim, theta_field="rope_theta" if is_full else "rope_local_base_freq", rope=rope
        )
        if rotary.dynamic or rotary.dual_chunk:
            rope.unsupported("rope_type", "rotations that follow the prompt's length in this family")
        return rotary

    def scores(self, g: Builder) -> Scores:
        return replace(super().scores(g), cap=0)  # transformers passes over attn_logit_softcapping in this family

    def visibility(self, index: int) -> Visibility:
        if self.is_bidirectional:
            return Visibility(causal=False)
        usual = Decoder.visibility(self, index)
        return replace(usual, longest_span=self.longest_span(index)) if usual.causal else usual

    def longest_span(self, index: int) -> int:
        """An image's tokens see each other both ways."""
        has_images = self.fields.get("vision_config") is not None or "mm_tokens_per_image" in self.fields.values
        return self.fields.size("mm_tokens_per_image", IMAGE_TOKENS, high=4096) if has_images else 0


def _gguf_config(settings: Settings) -> dict[str, Any]:
    """A file does not say whether an mmproj file goes with it."""
    return gemma2.gguf_config(settings, period=6, layers_of_27b=62) | {"mm_tokens_per_image": IMAGE_TOKENS}


GGUF = replace(
    gemma2.GGUF,
    name="gemma3",
    model_type="gemma3",
    fields={**gemma2.GGUF.fields, "rope.freq_base_swa": "rope_local_base_freq"},
    config=_gguf_config,
)
FAMILIES = [Family(model_types=("gemma3",), network=Gemma3, ties_embeddings=True, gguf=(GGUF,))]
