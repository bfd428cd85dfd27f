"""What the chat APIs ask in common: messages, and the tools that the reply may call."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace.core.checks import show
from headrace.core.errors import RequestError
from headrace.core.sampling_params import SamplingParams
from headrace.core.structured import asks_for_json
from headrace.text.attachments import Attachments
from headrace.text.custom_call import custom_call_grammar
from headrace.text.dialects.dialect import Dialect
from headrace.text.grammar import Grammars, structured_grammar
from headrace.text.tools import Expansion, Function, Toolbox


@dataclass(kw_only=True)
class Conversation:
    """Checked messages and tools, in the form of OpenAI's chat API, which templates expect."""

    messages: list[Any]
    tools: list[Any] = field(default_factory=list)
    tool_choice: str = "auto"  # or "none" or "required"
    allowed_tools: list[Any] | None = None  # the names that may be called, if not all
    input_grammars: Mapping[str, str] = field(default_factory=dict)  # in Lark, by the name of a custom tool
    parallel_tool_calls: bool = True
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    max_thought_tokens: int | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    mm_processor_kwargs: Mapping[str, Any] | None = None
    attachments: Attachments | None = None  # once the media have been taken out of the messages

    def force_call(self, *names: Any) -> None:
        self.tool_choice, self.allowed_tools, self.parallel_tool_calls = "required", list(names), False

    def toolbox(self) -> Toolbox | None:
        expansion = Expansion()
        functions = {one.name: one for one in (self._function(tool["function"], expansion) for tool in self.tools)}
        num_shown = len(functions)
        if self.allowed_tools is not None:
            for name in self.allowed_tools:
                if not isinstance(name, str) or name not in functions:
                    raise RequestError(f"tool_choice names {show(name)}, which is not among the tools. Add it to them.")
            functions = {name: functions[name] for name in self.allowed_tools}
        required = self.tool_choice == "required"
        if required and not functions:
            raise RequestError("tool_choice requires a call, but there are no tools. Add some, or leave it out.")
        if not functions or self.tool_choice == "none":
            return None
        return Toolbox(functions, required, self.parallel_tool_calls, is_narrowed=len(functions) < num_shown)

    def _function(self, given: Any, expansion: Expansion) -> Function:
        name, is_strict = given["name"], given.get("strict") is True
        return Function(name, given.get("parameters") or {}, is_strict, expansion, self.input_grammars.get(name, ""))


def call_grammars(dialect: Dialect, toolbox: Toolbox, params: SamplingParams) -> Grammars | None:
    structured = params.structured_outputs
    if function := toolbox.forced_custom:
        return custom_call_grammar(function)
    if toolbox.required:
        return dialect.call_grammar(toolbox)
    if structured is None:
        is_strict = any(function.strict for function in toolbox.functions.values())
        return dialect.call_grammar(toolbox) if is_strict or toolbox.is_narrowed else None
    return dialect.call_grammar(toolbox, structured_grammar(structured)) if asks_for_json(structured) else None
