"""What each task puts on a family's trunk."""

from collections.abc import Sequence
from typing import Literal

from headrace.core.weight import Axis
from headrace.models.blocks import Trunk, linear
from headrace.models.config import Fields
from headrace.program.builder import Builder
from headrace.program.ops import Value

# generate and embed give logits and hidden states; the others give a score for each label.
Head = Literal["generate", "embed", "classify", "yes_no", "reward", "step_reward"]


def add_head(g: Builder, trunk: Trunk, fields: Fields, head: Head, label_ids: Sequence[int] = ()) -> Value:
    """`label_ids` are the tokens whose logits a yes_no head keeps."""
    hidden = trunk.shape.hidden
    if head in ("generate", "yes_no"):
        weight = g.at(trunk.head_name).weight("weight", trunk.shape.vocab, hidden)
        if fields.flag("tie_word_embeddings", False):
            g.tie(trunk.embedding, weight)
        return g.at(trunk.head_name).linear(trunk.hidden, weight.take([range(token, token + 1) for token in label_ids]))
    g.skip(f"{trunk.head_name}.weight", "lm_head.weight")
    if head == "embed":
        g.skip("score.*")
        return trunk.hidden
    if head == "classify":
        labels = Axis("labels", fields.size("num_labels", len(fields.section("id2label")) or 2))
        return linear(g.at("score"), trunk.hidden, labels, hidden, bias=False)
    inner = g.act(linear(g.at("score.0"), trunk.hidden, hidden, hidden, bias=True), "relu")
    return linear(g.at("score.2"), inner, Axis("labels", 1 if head == "reward" else 2), hidden, bias=True)
