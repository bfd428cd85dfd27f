"""The language model of Qwen3-ASR, which is Qwen3. Its first release has all of the model under "thinker"."""

from dataclasses import replace

from headrace.models.family import Family
from headrace.models.qwen2 import CHATML
from headrace.models.qwen3 import Qwen3
from headrace.weights.naming import Naming

FAMILIES = [
    Family(
        model_types=("qwen3_asr",),
        network=Qwen3,
        ties_embeddings=True,
        naming=Naming(replacements=(("thinker.", ""),)),
        plain_chat=replace(CHATML, end_tokens=("<|endoftext|>", "<|im_end|>"), ends_any_template=True),
    )
]
