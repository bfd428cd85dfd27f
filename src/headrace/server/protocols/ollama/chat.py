"""/api/chat"""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import pydantic

from headrace.core.schema import Items, Schema, Sized, Unchecked
from headrace.frontend.conversation import Conversation
from headrace.frontend.reply import Block
from headrace.server import limits
from headrace.server.protocols.common import BodyType, Json
from headrace.server.protocols.fields import FEW_TOOLS, Tool
from headrace.server.protocols.ollama.bodies import AnswerBody, lowercased
from headrace.server.protocols.ollama.context import fitted_chat, within_context
from headrace.server.protocols.ollama.images import content_with_images
from headrace.server.protocols.ollama.lines import LinesReply, envelope, rendering
from headrace.server.protocols.tool_kinds import OfferedTools
from headrace.server.served_model import ServedModel


class OllamaFunctionCall(Schema):
    name: str
    arguments: dict[str, Unchecked[str | float | bool | None]] | str | None = None


class OllamaToolCall(Schema):
    id: str | None = None
    function: OllamaFunctionCall


class OllamaMessage(Schema):
    role: Annotated[str, pydantic.AfterValidator(str.lower)]
    content: str | None = None
    thinking: str | None = None
    images: Items[str] | None = None
    tool_calls: Items[OllamaToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _in_any_case(cls, given: Any) -> Any:
        return lowercased(given) if isinstance(given, dict) else given


def _with_usual_type(tool: Any) -> Any:
    """Go's client writes an empty type where its caller gave none."""
    return tool | {"type": "function"} if isinstance(tool, dict) and not tool.get("type") else tool


OllamaTool = Annotated[Tool, pydantic.BeforeValidator(_with_usual_type)]


class OllamaChatBody(AnswerBody):
    messages: Annotated[Items[OllamaMessage], Sized("message", limits.MAX_MESSAGES)] | None = None
    tools: Annotated[Items[OllamaTool], FEW_TOOLS] | None = None

    @classmethod
    def read(cls: type[BodyType], data: Json) -> BodyType:
        limits.check_tool_bytes(lowercased(data).get("tools"))  # like every size, before what is inside
        return super().read(data)

    @classmethod
    def is_empty(cls, data: Json) -> bool:
        return data.get("messages") in (None, [])

    @classmethod
    def empty_reply(cls, model: str, done_reason: str) -> Json:
        return envelope(model, done_reason) | _assistant("")


def prepare(served: ServedModel, body: OllamaChatBody) -> "OllamaChatReply | Json":
    if not body.messages:
        return body.empty_reply(body.reply_name(served), "load")
    params, messages = body.params(served), messages_of(body.messages)
    has_begun = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    if has_begun and not messages[-1]["content"] and len(messages) > 1:  # a place that a client holds for the answer
        messages, has_begun = messages[:-1], False
    conversation = Conversation(
        messages=messages,
        tools=OfferedTools(body.tools or ()).functions,
        template_variables=body.template_variables(served),
        continue_final_message=has_begun,
        mm_processor_kwargs=body.mm_processor_kwargs,
    )
    prompt = fitted_chat(served, conversation, params, body)
    if body.only_renders:
        return rendering(body.reply_name(served), prompt) | _assistant("")
    job = served.reply_job(prompt, within_context(params, prompt, served, body), conversation)
    return OllamaChatReply(job, served, body)


def messages_of(given: Sequence[OllamaMessage]) -> list[Json]:
    """In OpenAI's form. Ollama's calls need no ids, and a result may name only its tool, or nothing."""
    messages: list[Json] = []
    unanswered: list[Json] = []
    num_calls = 0
    for index, one in enumerate(given):
        content = content_with_images(one.content or "", one.images or (), f"messages[{index}].images")
        message: Json = {"role": one.role, "content": content}
        if one.thinking:
            message["reasoning_content"] = one.thinking
        if one.role == "tool":
            message |= _answer(one, unanswered)
        elif one.tool_calls:
            message["tool_calls"] = [_call(call, num_calls + place) for place, call in enumerate(one.tool_calls)]
            unanswered, num_calls = list(message["tool_calls"]), num_calls + len(one.tool_calls)
        messages.append(message)
    return messages


def _call(call: OllamaToolCall, number: int) -> Json:
    """An id that is made up must be the same at the next turn, or the prompt would miss the prefix cache."""
    function = {"name": call.function.name, "arguments": call.function.arguments or {}}
    return {"id": call.id or f"call{number:05}", "type": "function", "function": function}


def _answer(result: OllamaMessage, unanswered: list[Json]) -> Json:
    """The fields that tie a result to its call, which leaves `unanswered`."""
    calls = unanswered[: limits.MAX_TOOLS]
    by_id = [call for call in calls if call["id"] == result.tool_call_id]
    if not (found := by_id or [call for call in calls if result.tool_name in (None, "", call["function"]["name"])]):
        return {"tool_call_id": result.tool_call_id, "name": result.tool_name}
    unanswered.remove(call := found[0])
    return {"tool_call_id": call["id"], "name": call["function"]["name"]}


def _assistant(content: str, **others: Any) -> Json:
    return {"message": {"role": "assistant", "content": content} | {key: one for key, one in others.items() if one}}


class OllamaChatReply(LinesReply):
    def show(self, content: str, thinking: str, calls: list[Block]) -> Json:
        """Arguments must be an object. A call without one is never run, so it is shown as text."""
        shown = []
        for block in calls:
            try:
                arguments = msgspec.json.decode(block.text, type=dict)
            except (msgspec.DecodeError, RecursionError):  # it was cut short
                content += f"{block.name}({block.text}"
                continue
            function = {"index": block.call_index, "name": block.name, "arguments": arguments}
            shown.append({"id": block.call_id, "function": function})
        return _assistant(content, thinking=thinking, tool_calls=shown)
