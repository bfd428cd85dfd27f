"""SmolLM3, which writes Hermes's calls. Its templates show no past calls, and the first read only `xml_tools`."""

from dataclasses import replace

from headrace.text.dialects import hermes
from headrace.text.dialects.dialect import ChatData
from headrace.text.history import with_calls_in_content
from headrace.text.tool_prompt import shows_calls, shows_tools, write_calls

_VARIABLE = "xml_tools"


def _adapt(template: str, data: ChatData) -> ChatData:
    tools = {_VARIABLE: data["tools"]} if data["tools"] and not shows_tools(template) else {}
    messages = data["messages"] if shows_calls(template) else with_calls_in_content(data["messages"], write_calls)
    return data | tools | {"messages": messages}


DIALECT = replace(
    hermes.DIALECT, matches=lambda template: _VARIABLE in template, adapt=_adapt, places_tools=True, places_calls=True
)
