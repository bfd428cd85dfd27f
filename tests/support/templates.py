"""Small chat templates with the marks by which each form of tool call and of reasoning is detected."""

from headrace.text.dialects.registry import DIALECTS

# By the form of their calls. None stands for a request that offers no tools.
FORMS = {
    None: DIALECTS["hermes"],
    "json": DIALECTS["hermes"],
    "tags": DIALECTS["function_tags"],
    "llama": DIALECTS["bare_json"],
}
_TURNS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} FORM<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)
_THINKING = "{{ '<think>\\n' if enable_thinking is true else '<think></think>' if enable_thinking is false else '' }}"

JSON_CALLS = _TURNS.replace("FORM", "<tool_call>").replace("OPENING", _THINKING)
TAG_CALLS = _TURNS.replace("FORM", "<tool_call><function=").replace("OPENING", _THINKING)
LLAMA_CALLS = _TURNS.replace("FORM", 'ipython "parameters"').replace("OPENING", "")
