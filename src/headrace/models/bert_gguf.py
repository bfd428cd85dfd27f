"""llama.cpp stores BERT, RoBERTa and DistilBERT as one architecture, with positions that begin at 0."""

from collections.abc import Mapping
from typing import Any

from headrace.core.errors import ModelError
from headrace.weights.gguf.architecture import Architecture, Settings
from headrace.weights.gguf.layer import Layer

# A layer's modules in BERT.
LAYER_NAMES = {
    **{f"attn_{name[0]}": f"attention.self.{name}" for name in ("query", "key", "value")},
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}


def _config(settings: Settings) -> Mapping[str, Any]:
    def num_rows(name: str) -> int:
        shape = settings.tensors[name].shape if name in settings.tensors else (0, 0)
        return shape[0] if len(shape) > 1 else 1

    config: dict[str, Any] = {"type_vocab_size": num_rows("token_types.weight")}
    if num_positions := num_rows("position_embd.weight"):
        config["max_position_embeddings"] = num_positions
    if not (num_labels := num_rows("cls.output.weight")):
        return config
    if "cls.weight" not in settings.tensors:
        raise ModelError(
            f"{settings.check.context}the classifier lacks cls.weight, the pooler that llama.cpp's converter leaves "
            "out of a BERT. Its scores would be wrong: load the original checkpoint."
        )
    labels = {str(index): label for index, label in enumerate(settings.array("classifier.output_labels"))}
    return config | {"architectures": ["BertForSequenceClassification"], "num_labels": num_labels, "id2label": labels}


def _restore(layer: Layer) -> None:
    layer.split_qkv()
    for name in ("token_types.weight", "cls.output.weight"):  # quantising drops an axis of one row
        if (tensor := layer.tensors.get(name)) and len(tensor.shape) == 1:
            layer.tensors[name] = tensor.as_one_row()


GGUF = Architecture(
    "bert",
    "bert",
    config=_config,
    tensor_names={
        **LAYER_NAMES,
        "token_embd": "bert.embeddings.word_embeddings",
        "token_types": "bert.embeddings.token_type_embeddings",
        "position_embd": "bert.embeddings.position_embeddings",
        "token_embd_norm": "bert.embeddings.LayerNorm",
        "blk": "bert.encoder.layer",
        "cls": "bert.pooler.dense",
        **{f"cls.output.{part}": f"classifier.{part}" for part in ("weight", "bias")},
    },
    restore=_restore,
)
