"""Qwen3: each query and key head is normalised, and the head size is independent of the hidden size."""

from headrace.models.family import Family, Reranker
from headrace.models.qwen2 import CHATML, Qwen2
from headrace.text.dialects.think import THINK
from headrace.weights.gguf.architecture import Architecture
from headrace.weights.tensorrt import Variant


class Qwen3(Qwen2):
    qk_norm = True
    defaults = Qwen2.defaults | {"head_dim": 128}


RERANKER = Reranker(
    name_part="reranker",
    label_tokens=("no", "yes"),
    prompt=(
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
        f"<|im_start|>assistant\n{THINK.opening}\n\n{THINK.closing}\n\n"
    ),
    instruction="Given a web search query, retrieve relevant passages that answer the query",
    opening="<|im_start|>",
)
FAMILIES = [
    Family(
        model_types=("qwen3",),
        network=Qwen3,
        gguf=(Architecture("qwen3", "qwen3"),),
        tensorrt=Variant(),
        plain_chat=CHATML,
        reranker=RERANKER,
    )
]
