"""BERT: learned positions and token types, attention both ways, and a norm after each residual sum."""

from dataclasses import replace

from headrace.core.weight import Axis
from headrace.models.bert_gguf import GGUF, LAYER_NAMES
from headrace.models.blocks import layer_norm, linear
from headrace.models.config import Fields, read_shape
from headrace.models.family import Family
from headrace.models.heads import Classifier, EncoderTrunk
from headrace.models.rope import Rotary
from headrace.program.builder import Builder
from headrace.program.ops import Rotation, Value, Visibility

_DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
}


class Bert:
    scope, layers, names = "bert", "encoder.layer", LAYER_NAMES
    classifier = Classifier("bert.pooler.dense", "classifier")
    defaults = _DEFAULTS

    def __init__(self, fields: Fields) -> None:
        self.fields = fields = fields.with_defaults(**self.defaults)
        if fields.get("position_embedding_type", "absolute") != "absolute":
            fields.unsupported("position_embedding_type", "any positions but absolute ones in this family")
        if fields.flag("is_decoder", False):
            fields.unsupported("is_decoder", "this family as a decoder")
        self.shape, self.eps = read_shape(fields), fields.positive("layer_norm_eps", 1e-12)

    def first_position(self) -> int:
        return 0

    def build(self, g: Builder) -> EncoderTrunk:
        fields, shape, model, first = self.fields, self.shape, g.at(self.scope), self.first_position()
        for unused in ("embeddings.position_ids", "embeddings.token_type_ids", "pooler.*"):
            g.skip(unused, f"{self.scope}.{unused}")
        g.skip("cls.*", "lm_head.*", "vocab_*")  # the heads of pre-training
        tables = model.at("embeddings")
        positions = Axis("positions", fields.size("max_position_embeddings"))
        fields.check.integer("max_position_embeddings", positions.size, first + 1)
        embedding = tables.weight("word_embeddings.weight", shape.vocab, shape.hidden)
        x = tables.embed(embedding)
        if num_types := fields.count("type_vocab_size"):
            types = tables.weight("token_type_embeddings.weight", Axis("segments", num_types), shape.hidden)
            x = tables.add(x, tables.lookup(types, by="segment"))
        by_position = tables.weight("position_embeddings.weight", positions, shape.hidden)
        x = tables.add(x, tables.lookup(by_position, by="position", offset=first))
        x = layer_norm(tables.at("LayerNorm"), x, shape.hidden, self.eps)
        for layer in model.layers(shape.num_layers, self.layers):
            x = self._layer(layer, x)
        unrotated = Rotary(shape.head_dim, 0.0, Rotation((), (), 1.0), positions.size - first)
        # A GGUF file of DistilBERT, whose classifier has a ReLU, differs from BERT's only in lacking token types.
        classifier = self.classifier if num_types else replace(self.classifier, activation="relu")
        return EncoderTrunk(shape, unrotated, x, embedding, classifier=classifier)

    def _layer(self, g: Builder, x: Value) -> Value:
        shape, at = self.shape, {part: g.at(name) for part, name in self.names.items()}
        q = linear(at["attn_q"], x, shape.q_heads, shape.hidden, bias=True)
        k, v = (linear(at[part], x, shape.kv_heads, shape.hidden, bias=True) for part in ("attn_k", "attn_v"))
        mixed = g.at("attention").attention([q], k, v, head_dim=shape.head_dim, visibility=Visibility(causal=False))
        x = g.add(x, linear(at["attn_output"], mixed, shape.hidden, shape.q_heads, bias=True))
        x = layer_norm(at["attn_output_norm"], x, shape.hidden, self.eps)
        inner = g.act(linear(at["ffn_up"], x, shape.ffn, shape.hidden, bias=True), self.fields.activation("gelu"))
        x = g.add(x, linear(at["ffn_down"], inner, shape.hidden, shape.ffn, bias=True))
        return layer_norm(at["layer_output_norm"], x, shape.hidden, self.eps)


FAMILIES = [Family(model_types=("bert",), network=Bert, is_encoder=True, gguf=(GGUF,))]
