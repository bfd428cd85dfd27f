"""Mistral's calls from its eleventh tokenizer on: [TOOL_CALLS]f[ARGS]{...}, in that one with an id before [ARGS]."""

from collections.abc import Collection
from dataclasses import replace

from headrace.text.dialects import bracket_list
from headrace.text.dialects.bracket_list import ARGUMENTS, CALL_ID, CALLS, THOUGHTS, BracketParser
from headrace.text.grammar import literal
from headrace.text.tool_grammar import CallWriter
from headrace.text.tools import Function


class _Parser(BracketParser):
    separators = (CALLS,)


class _Writer(CallWriter):
    opening = CALLS
    separators = _Parser.separators

    def call(self, function: Function) -> str:
        """The lexer never goes back, so all that comes before the arguments is one terminal."""
        head = self.terminal(f"{literal(function.name)} ({literal(CALL_ID)} /[a-zA-Z0-9]{{9}}/)? {literal(ARGUMENTS)}")
        return f"{head} {self.arguments(function)}"


def tekken_template(version: str, control_tokens: Collection[str]) -> str | None:
    """For a checkpoint with tekken.json and no template, whose publisher writes prompts in code."""
    named = f"{CALLS}{{{{ call.function.name }}}}"
    arguments = f"{ARGUMENTS}{{{{ call.function.arguments | tojson }}}}"
    with_id = "{{ m.tool_call_id }}[TOOL_CONTENT]"
    listed = (
        f"{{{{ '{CALLS}[' if loop.first else ', ' }}}}"
        "{{ dict(call.function, id=call.id) | tojson }}{{ ']' if loop.last }}"
    )
    # A call, what begins a result, and which of the user's turns the tools stand before.
    forms = {
        "v7": (listed, with_id, "last"),
        "v11": (f"{named}{CALL_ID}{{{{ call.id }}}}{arguments}", with_id, "last"),
        "v13": (named + arguments, "", "first"),
    }
    if version not in forms:
        return None
    call, result_opening, place = forms[version]
    return (
        (f"{{# The model may write {THOUGHTS.opening}. #}}" if THOUGHTS.opening in control_tokens else "")
        + "{{ bos_token }}{% set asked = messages | selectattr('role', '==', 'user') | list %}"
        "{% for m in messages %}{% if m.role == 'system' %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]"
        f"{{% elif m.role == 'user' %}}{{% if tools and m is sameas (asked | {place}) %}}"
        "[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}[INST]{{ m.content }}[/INST]"
        f"{{% elif m.role == 'tool' %}}[TOOL_RESULTS]{result_opening}{{{{ m.content }}}}[/TOOL_RESULTS]"
        "{% elif m.role == 'assistant' %}{{ m.content }}{% for call in m.tool_calls or [] %}"
        + call
        + "{% endfor %}{{ eos_token }}{% endif %}{% endfor %}"
    )


DIALECT = replace(
    bracket_list.DIALECT,
    matches=lambda template: CALLS in template and ARGUMENTS in template,
    parser=_Parser,
    writer=_Writer,
)
