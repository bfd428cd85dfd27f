"""Encoders whose bytes depend only on their tensors' names and shapes, as in seeded.py."""

import tokenizers

from support import seeded

SIZES = {name: size for name, size in seeded.SIZES.items() if name not in ("num_key_value_heads", "head_dim")}
# The layers' scope, and then each one's modules.
_BERT_NAMES = (
    "encoder.layer",
    *(f"attention.{name}" for name in ("self.query", "self.key", "self.value", "output.dense", "output.LayerNorm")),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILBERT_NAMES = (
    "transformer.layer",
    *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)


def write_encoder(folder, model_type, head=None):
    """`head` names the two modules of a classifier with one label."""
    hidden, ffn = SIZES["hidden_size"], SIZES["intermediate_size"]
    config = {"model_type": model_type, "architectures": ["ForSequenceClassification" if head else "Model"]} | SIZES
    tables = {"word": seeded.VOCAB_SIZE, "position": SIZES["max_position_embeddings"]}
    tables |= {} if model_type == "distilbert" else {"token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (count, hidden) for name, count in tables.items()}
    modules = {"embeddings.LayerNorm": (hidden,)} | dict(zip(head or (), [(hidden, hidden), (1, hidden)], strict=False))
    layers, *names = _DISTILBERT_NAMES if model_type == "distilbert" else _BERT_NAMES
    layer_shapes = [*[(hidden, hidden)] * 4, (hidden,), (ffn, hidden), (hidden, ffn), (hidden,)]
    for index in range(SIZES["num_hidden_layers"]):
        modules |= {f"{layers}.{index}.{name}": shape for name, shape in zip(names, layer_shapes, strict=True)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    tensors = {name: seeded.tensor(name, shape) for name, shape in shapes.items()}
    seeded.write_checkpoint(folder, config | {"num_labels": 1}, tensors)
    seeded.write_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("<|im_end|>", 258), ("<|im_start|>", 257))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
