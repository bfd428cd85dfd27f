"""The think block, which several dialects share."""

from headrace.text.thoughts import ThoughtBlock

THINK = ThoughtBlock(
    opening="<think>",
    closing="</think>",
    mention="think>",
    turn_ends=("<|im_end|>", "<|eot_id|>", "<|end_of_role|>", "<\uff5cAssistant\uff5c>"),
)
