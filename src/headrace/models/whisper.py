"""Whisper's decoder. Each of its sequences begins with the rows of the encoder, which is towers/whisper.py."""

from headrace.core.weight import Axis
from headrace.models.blocks import Trunk, layer_norm, linear
from headrace.models.config import MAX_HEADS, MAX_LAYERS, Fields, Shape
from headrace.models.family import Family, PlainChat
from headrace.models.rope import Rotary
from headrace.program.builder import Builder
from headrace.program.ops import Activation, Rotation, Value, Visibility

EPS = 1e-5
DEFAULTS = {
    "vocab_size": 51865,
    "num_mel_bins": 80,
    "d_model": 384,
    "encoder_layers": 4,
    "encoder_attention_heads": 6,
    "encoder_ffn_dim": 1536,
    "decoder_layers": 4,
    "decoder_attention_heads": 6,
    "decoder_ffn_dim": 1536,
    "max_source_positions": 1500,
    "max_target_positions": 448,
}
_NO_CHAT = "This model writes what it hears, and cannot chat. Use transcribe, or /v1/audio/transcriptions."


def attention(
    g: Builder, x: Value, source: Value, head_dim: int, visibility: Visibility, *, key_bias: bool = False
) -> Value:
    """The keys and values come from `source`."""
    hidden, q_heads, kv_heads = (Axis(name, x.width) for name in ("hidden", "q_heads", "kv_heads"))
    q = linear(g.at("q_proj"), x, q_heads, hidden, bias=True)
    k = linear(g.at("k_proj"), source, kv_heads, hidden, bias=key_bias)
    v = linear(g.at("v_proj"), source, kv_heads, hidden, bias=True)
    mixed = g.attention([q], k, v, head_dim=head_dim, visibility=visibility)
    return linear(g.at("out_proj"), mixed, hidden, q_heads, bias=True)


def feed_forward(g: Builder, x: Value, ffn: Axis, activation: Activation) -> Value:
    """With its norm and its residual sum."""
    hidden = Axis("hidden", x.width)
    inner = linear(g.at("fc1"), layer_norm(g.at("final_layer_norm"), x, hidden, EPS), ffn, hidden, bias=True)
    return g.add(x, linear(g.at("fc2"), g.act(inner, activation), hidden, ffn, bias=True))


class Whisper:
    def __init__(self, fields: Fields) -> None:
        self.fields = fields = fields.with_defaults(**DEFAULTS)
        width, num_heads = fields.size("d_model"), fields.size("decoder_attention_heads", high=MAX_HEADS)
        if width % num_heads:
            fields.check.refuse("decoder_attention_heads", num_heads, f"a divisor of d_model, {width}")
        self.shape = Shape(
            vocab=Axis("vocab", fields.size("vocab_size")),
            hidden=Axis("hidden", width),
            ffn=Axis("ffn", fields.size("decoder_ffn_dim")),
            num_layers=fields.size("decoder_layers", high=MAX_LAYERS),
            num_heads=num_heads,
            num_kv_heads=num_heads,
            head_dim=width // num_heads,
        )
        self.num_encoded = fields.size("max_source_positions")

    def build(self, g: Builder) -> Trunk:
        shape, model = self.shape, g.at("model.decoder")
        g.skip("model.encoder.*", "encoder.*")
        embedding = model.weight("embed_tokens.weight", shape.vocab, shape.hidden)
        positions = Axis("positions", self.fields.size("max_target_positions"))
        by_position = model.weight("embed_positions.weight", positions, shape.hidden)
        x = model.add(model.embed(embedding), model.lookup(by_position, by="position", offset=-self.num_encoded))
        for layer in model.layers(shape.num_layers):
            x = self._layer(layer, x)
        unrotated = Rotary(shape.head_dim, 0.0, Rotation(()), self.num_encoded + positions.size)
        return Trunk(shape, unrotated, layer_norm(model.at("layer_norm"), x, shape.hidden, EPS), embedding, "proj_out")

    def _layer(self, g: Builder, x: Value) -> Value:
        hidden, head_dim = self.shape.hidden, self.shape.head_dim
        normed = layer_norm(g.at("self_attn_layer_norm"), x, hidden, EPS)
        x = g.add(x, attention(g.at("self_attn"), normed, normed, head_dim, Visibility(first_key=self.num_encoded)))
        normed, heard = layer_norm(g.at("encoder_attn_layer_norm"), x, hidden, EPS), g.encoded(hidden.size)
        x = g.add(x, attention(g.at("encoder_attn"), normed, heard, head_dim, Visibility(num_keys=self.num_encoded)))
        return feed_forward(g, x, self.shape.ffn, self.fields.activation("gelu", "activation_function"))


FAMILIES = [
    Family(
        model_types=("whisper",),
        network=Whisper,
        only_transcribes=True,
        ties_embeddings=True,
        plain_chat=PlainChat(template=f"{{{{ raise_exception('{_NO_CHAT}') }}}}", end_tokens=()),
        prompt_embeds_refusal="This model writes what it hears",
    )
]
