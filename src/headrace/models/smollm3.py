"""SmolLM3: Llama, with every fourth layer unrotated."""

from headrace.models.decoder import Decoder
from headrace.models.family import Family
from headrace.models.llama import restore_rotary_halves
from headrace.models.rope import Rotary
from headrace.weights.gguf.architecture import Architecture


class SmolLM3(Decoder):
    defaults = {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
    }

    def rotates(self, index: int) -> bool:
        """In spite of its name, no_rope_layers has a 1 for each layer that does."""
        fields, count = self.fields, self.shape.num_layers
        if (flags := fields.get("no_rope_layers")) is None:
            return (index + 1) % fields.size("no_rope_layer_interval", 4) > 0
        if not isinstance(flags, list) or len(flags) < count or flags[index] not in (0, 1):
            fields.check.refuse("no_rope_layers", flags, f"a list with 0 or 1 for each of {count} layers")
        return bool(flags[index])

    def slides(self, index: int) -> bool:
        return not self.rotates(index)

    def rotary_of(self, index: int) -> Rotary:
        return self.rotary if self.rotates(index) else self.rotary.unrotated


_GGUF = Architecture(
    "smollm3", "smollm3", fields={"attention.rope_pattern": "no_rope_layers"}, restore=restore_rotary_halves
)
FAMILIES = [Family(model_types=("smollm3",), network=SmolLM3, ties_embeddings=True, gguf=(_GGUF,))]
