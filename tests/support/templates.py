"""Small chat templates with the marks by which each form of tool call and of reasoning is detected."""

from headrace.text.dialects.registry import DIALECTS

# By the form of their calls. None stands for a request that offers no tools.
FORMS = {
    None: DIALECTS["hermes"],
    "json": DIALECTS["hermes"],
    "tags": DIALECTS["function_tags"],
    "llama": DIALECTS["bare_json"],
    **DIALECTS,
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

# Like Qwen's later ones, it takes a system turn only at the start, knows three levels of effort, and shows only the
# thoughts since the last user turn.
STRICT = (
    "{% if reasoning_effort is defined and enable_thinking is not false %}"
    "{% if reasoning_effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('No such effort') }}{% endif %}"
    "Effort: {{ reasoning_effort }}{% endif %}"
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} <tool_call><function=<|im_end|>\n{% endif %}"
    "{% set last = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('A late system turn') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index > last.user %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think></think>' if enable_thinking is false else '<think>\\n' }}{% endif %}"
)
