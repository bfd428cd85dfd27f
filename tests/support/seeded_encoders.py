"""Encoders whose bytes depend only on their tensors' names and shapes, as in seeded.py."""

import tokenizers

from support import seeded

SIZES = {name: size for name, size in seeded.SIZES.items() if name not in ("num_key_value_heads", "head_dim")}


def write_encoder(folder, model_type, head=None):
    """`head` names the two modules of a classifier with one label."""
    hidden, ffn = SIZES["hidden_size"], SIZES["intermediate_size"]
    config = {"model_type": model_type, "architectures": ["ForSequenceClassification" if head else "Model"]} | SIZES
    tables = {"word": seeded.VOCAB_SIZE, "position": SIZES["max_position_embeddings"], "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (count, hidden) for name, count in tables.items()}
    modules = {"embeddings.LayerNorm": (hidden,)} | dict(zip(head or (), [(hidden, hidden), (1, hidden)], strict=False))
    layer = {f"attention.{name}": (hidden, hidden) for name in ("self.query", "self.key", "self.value", "output.dense")}
    layer |= {"intermediate.dense": (ffn, hidden), "output.dense": (hidden, ffn)}
    layer |= dict.fromkeys(("attention.output.LayerNorm", "output.LayerNorm"), (hidden,))
    for index in range(SIZES["num_hidden_layers"]):
        modules |= {f"encoder.layer.{index}.{name}": shape for name, shape in layer.items()}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    tensors = {name: seeded.tensor(name, shape) for name, shape in shapes.items()}
    seeded.write_checkpoint(folder, config | {"num_labels": 1}, tensors)
    seeded.write_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("<|im_end|>", 258), ("<|im_start|>", 257))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
