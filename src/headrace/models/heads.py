"""What each task puts on a family's trunk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from headrace.core.weight import Axis
from headrace.models.blocks import Trunk, linear
from headrace.models.config import Fields
from headrace.program.builder import Builder
from headrace.program.ops import Activation, Value

# generate gives logits. embed gives hidden states, and so does classify_pooled, whose classifier comes after the
# pooling. The others give a score for each label.
Head = Literal["generate", "embed", "classify", "classify_pooled", "token_classify", "yes_no", "reward", "step_reward"]
HEAD_SCOPES = ("score.", "classifier.", "pre_classifier.")  # of the tensors that a classifier adds to its base


@dataclass(frozen=True)
class Classifier:
    """The modules of an encoder's head for sequences, and the activation between them."""

    dense: str
    output: str
    activation: Activation = "tanh"


@dataclass(frozen=True, kw_only=True)
class EncoderTrunk(Trunk):
    classifier: Classifier


def add_head(g: Builder, trunk: Trunk, fields: Fields, head: Head, label_ids: Sequence[int] = ()) -> Value:
    """`label_ids` are the tokens whose logits a yes_no head keeps."""
    hidden = trunk.shape.hidden
    if head in ("generate", "yes_no"):
        weight = g.at(trunk.head_name).weight("weight", trunk.shape.vocab, hidden)
        if fields.flag("tie_word_embeddings", False):
            g.tie(trunk.embedding, weight)
        scope, rows = g.at(trunk.head_name), [range(token, token + 1) for token in label_ids]
        logits = scope.linear(scope.scale(trunk.hidden, trunk.logit_scale), weight.take(rows))
        return scope.soft_cap(logits, trunk.logit_cap) if trunk.logit_cap else logits
    g.skip(f"{trunk.head_name}.weight", "lm_head.weight")
    classifier = trunk.classifier if isinstance(trunk, EncoderTrunk) else None
    if head in ("embed", "classify_pooled"):
        g.skip(*(f"{scope}*" for scope in HEAD_SCOPES))
        return trunk.hidden
    labels = Axis("labels", fields.size("num_labels", len(fields.section("id2label")) or 2))
    if head == "token_classify":
        bias = fields.flag("token_classification_bias", True)
        return linear(g.at("classifier" if classifier else "score"), trunk.hidden, labels, hidden, bias=bias)
    if classifier:
        pooled = linear(g.at(classifier.dense), trunk.hidden, hidden, hidden, bias=True)
        return linear(g.at(classifier.output), g.act(pooled, classifier.activation), labels, hidden, bias=True)
    if head == "classify":
        return linear(g.at("score"), trunk.hidden, labels, hidden, bias=False)
    inner = g.act(linear(g.at("score.0"), trunk.hidden, hidden, hidden, bias=True), "relu")
    return linear(g.at("score.2"), inner, Axis("labels", 1 if head == "reward" else 2), hidden, bias=True)
