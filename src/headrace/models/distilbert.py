"""DistilBERT: BERT without token types, under other names."""

from headrace.models.bert import Bert
from headrace.models.config import Fields
from headrace.models.family import Family
from headrace.models.heads import Classifier

_FIELDS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "activation": "hidden_act",
}
_LAYER_NAMES = {
    **{f"attn_{name}": f"attention.{name}_lin" for name in "qkv"},
    "attn_output": "attention.out_lin",
    "attn_output_norm": "sa_layer_norm",
    "ffn_up": "ffn.lin1",
    "ffn_down": "ffn.lin2",
    "layer_output_norm": "output_layer_norm",
}


class DistilBert(Bert):
    scope, layers, names = "distilbert", "transformer.layer", _LAYER_NAMES
    classifier = Classifier("pre_classifier", "classifier", "relu")
    defaults = Bert.defaults | {"num_hidden_layers": 6}

    def __init__(self, fields: Fields) -> None:
        renamed = {new: fields.get(old) for old, new in _FIELDS.items() if fields.get(old)}
        fixed = {"type_vocab_size": 0, "layer_norm_eps": 1e-12}
        super().__init__(Fields({**fields.values, **renamed, **fixed}, fields.origin, fields.asked))


FAMILIES = [Family(model_types=("distilbert",), network=DistilBert, is_encoder=True)]
