"""A small template in each further family's dialect, with the demands and the gaps of the published ones."""

import tokenizers

from support.checkpoints import copy_checkpoint, edit_json

_ALTERNATING = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{% endfor %}"
)
_NINE = "{% if ID | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}{{ ID }}"
_BRACKETS = _ALTERNATING + (
    "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role == 'system' %}{% if not loop.first %}{{ raise_exception('A late system turn') }}{% endif %}SYSTEM"
    "{% elif m.role == 'user' %}[INST]USER{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]" + _NINE.replace("ID", "m.tool_call_id") + "{{ m.content }}"
    "[/TOOL_RESULTS]{% else %}{{ m.content }}{% for c in m.tool_calls or [] %}CALL{% endfor %}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)
_ROLES = (
    "{% if tools %}<|start_of_role|>available_tools<|end_of_role|>{{ tools | tojson }}{% endif %}"
    "{% if thinking %}<|start_of_role|>system<|end_of_role|>Write ASKING.{% endif %}"
    "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
)
_BARS = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}TOOLS<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

TEMPLATES = {
    "harmony": (
        "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}<|end|>"
        "{% for t in tools or [] %}{{ '// ' + t.function.description }}{{ t.function | tojson }}{% endfor %}"
        "{% set last = namespace() %}{% for m in messages %}"
        "{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}{% set last.name = call.name %}"
        "{% if m.content and m.thinking %}{{ raise_exception('One text before a call') }}{% endif %}"
        "{% set answers = messages[loop.index:] | selectattr('role', '==', 'assistant') | rejectattr('tool_calls') %}"
        "{% if m.thinking and not answers | list %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "<|start|>assistant to=functions.{{ call.name }}<|channel|>commentary<|message|>"
        "{{ call.arguments | tojson }}<|call|>"
        "{% elif m.role == 'tool' %}<|start|>functions.{{ last.name }}<|message|>{{ m.content }}<|end|>"
        "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
        "{{ '<|end|>' if add_generation_prompt else '<|return|>' }}"
        "{% elif m.role == 'user' or loop.first and m.role in ('system', 'developer') %}"
        "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
    "quoted_call": (
        "{% if tools %}<|turn>system\n{{ tools | tojson }}<turn|>{% endif %}"
        "{% for m in messages if m.role != 'tool' %}"
        "{% if not (loop.previtem and loop.previtem.tool_calls and m.role == 'assistant') %}"
        "<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{% endif %}"
        "{% if m.tool_calls and m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}"
        "{% for c in m.tool_calls or [] %}<|tool_call>call:{{ c.function.name }}{{ '{' }}"
        "{% for key, value in c.function.arguments | dictsort %}"
        "{{ key }}:<|\"|>{{ value }}<|\"|>{{ ',' if not loop.last }}{% endfor %}}<tool_call|>{% endfor %}"
        "{% for c in m.tool_calls or [] %}{% for r in messages if r.tool_call_id == c.id %}"
        "<|tool_response>{{ c.function.name }}:{{ r.content }}<tool_response|>{% endfor %}{% endfor %}"
        "{% if m.content or not m.tool_calls %}{{ m.content }}<turn|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model\n"
        "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}{% endif %}"
    ),
    "bracket_list": _BRACKETS.replace("SYSTEM", "")
    .replace("USER", "{{ messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' }}")
    .replace("CALL", "[TOOL_CALLS][{{ c.function | tojson }}]" + _NINE.replace("ID", "c.id")),
    "bracket_args": "{# [THINK] #}"
    + _BRACKETS.replace("SYSTEM", "{{ m.content }}")
    .replace("USER", "")
    .replace(
        "CALL",
        "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]" + _NINE.replace("ID", "c.id") + "[ARGS]"
        "{{ c.function.arguments | tojson }}",
    ),
    "role_list": _ROLES.replace("ASKING", "'Here is my thought process:' and 'Here is my response:'"),
    "role_list in tags": _ROLES.replace("ASKING", "<think></think> and <response></response>"),
    "system_tools": _BARS.replace("TOOLS", "{{ '<|tool|>' + m.tools + '<|/tool|>' if 'tools' in m }}"),
    "functools_list": "{% if tools %}Write functools[...]: {{ tools | tojson }}{% endif %}"
    + _BARS.replace("TOOLS", ""),
    "xml_tools": (
        "{% if xml_tools %}<|im_start|>system\n{{ xml_tools | tojson }} <tool_call> <think><|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n{{ m.content }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "hermes without tools": (
        "{% for m in messages %}{% if m.role != ('user' if loop.index is odd else 'assistant') %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}"
        "<start_of_turn>{{ m.role }}\n{{ m.content | trim }}<end_of_turn>{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
    ),
}
_TOKENS = {
    "harmony": "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>",
    "quoted": '<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>',
    "bracket": "[INST] [/INST] [AVAILABLE_TOOLS] [TOOL_CALLS] [CALL_ID] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] "
    "[THINK] [/THINK]",
    "role": "<|start_of_role|> <|end_of_role|> <|tool_call|>",
    "system": "<|system|> <|user|> <|assistant|> <|end|> <|tool|> <|/tool|> <|tool_call|> <|/tool_call|>",
    "xml": "<|im_start|> <|im_end|>",
    "hermes": "<start_of_turn> <end_of_turn>",
}
_TOKENS["functools"] = _TOKENS["system"]


def special_tokens(name):
    return _TOKENS[name.replace("_", " ").split()[0]].split()


def copy_in_dialect(source, folder, name):
    """Every marker is a special token."""
    backend = tokenizers.Tokenizer.from_file(path := str(copy_checkpoint(source, folder) / "tokenizer.json"))
    backend.add_special_tokens(special_tokens(name))
    backend.save(path)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATES[name])
    return folder
