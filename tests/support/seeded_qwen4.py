"""The tensors of Qwen4, which are Qwen3.5's with streams in place of the layer norms, an indexer and n-grams."""

import numpy as np

from support import seeded

_HEAD_ROWS = (101, 103, 107, 109)  # two heads each of bigrams and trigrams


def tensors_of(config):
    hidden, size = config["hidden_size"], config["indexer_head_dim"]
    streams = config["hc_count"] * hidden
    tensors = seeded.tensors_of(config | {"model_type": "qwen3_5"})
    tensors = {
        name: one for name, one in tensors.items() if not name.endswith(("layernorm.weight", "model.norm.weight"))
    }
    read = {
        "hc_norm": (streams,),
        "input_mix_weight_down": (config["hc_lowrank"], streams),
        "input_mix_weight_up": (streams, config["hc_lowrank"]),
    }
    scopes = {"model.hyper_connection_mixer": read}
    for index, kind in enumerate(config["layer_types"]):
        layer = f"model.layers.{index}"
        for branch in ("attn", "mlp"):
            scopes[f"{layer}.{branch}_hyper_connection"] = read | {"block_inject_weight": (config["hc_count"], streams)}
        if kind != "linear_attention":
            projection = ((config["indexer_n_heads"] + 1) * size, hidden)
            scopes[f"{layer}.self_attn.indexer"] = {
                "index_qk_proj": projection,
                "q_layernorm": (size,),
                "k_layernorm": (size,),
            }
        if index + 1 in config.get("ple_layer_ids", []):
            scopes[f"{layer}.ple"] = {
                **dict.fromkeys(("norm_key", "norm_query", "norm_conv"), (streams,)),
                "key_proj": (streams, hidden),
                "value_proj": (hidden, hidden),
                "conv1d": (streams, 1, 4),
                "ple_embedding.ngram_embedding": (sum(_HEAD_ROWS), hidden // len(_HEAD_ROWS)),
            }
            constants = {
                "layer_multipliers": [23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071],
                "ngram_heads_vocab_sizes": _HEAD_ROWS,
                "ngram_heads_offsets": np.cumsum([0, *_HEAD_ROWS[:-1]]),
            }
            tensors |= {f"{layer}.ple.ple_embedding.{name}": np.array(one, np.int64) for name, one in constants.items()}
    shapes = {f"{scope}.{name}.weight": shape for scope, own in scopes.items() for name, shape in own.items()}
    return tensors | {name: seeded.tensor(name, shape) for name, shape in shapes.items()}
