"""/v1/responses, without stored state: each request brings its whole conversation."""

import itertools
from collections.abc import Collection, Iterator
from typing import Annotated, Any, ClassVar, Literal

import pydantic

from headrace.core.schema import FirstOf, Items, OrEmpty, Schema, Sized, Unchecked, Verbatim
from headrace.frontend.conversation import Conversation
from headrace.frontend.reply import Block, new_id
from headrace.server import limits
from headrace.server.errors import ApiError
from headrace.server.job import Job
from headrace.server.protocols.blocks import BlocksReply
from headrace.server.protocols.common import GenerationBody, Json, add_reasoning, as_given, thinking_variables
from headrace.server.protocols.fields import FEW_TOOLS, Format, Function, MaxTokens, TemplateVariables
from headrace.server.protocols.tool_choice import ToolChoice, choose_tools
from headrace.server.served_model import ServedModel
from headrace.text.message_schema import Content, text_of


class CallItem(Schema):
    type: Literal["function_call"]
    call_id: Unchecked[str | None] = None
    name: str
    arguments: Unchecked[str]


class CallOutputItem(Schema):
    type: Literal["function_call_output"]
    call_id: Unchecked[str | None] = None
    output: Content


class ReasoningItem(Schema):
    type: Literal["reasoning"]
    content: OrEmpty[Content] = None
    summary: OrEmpty[Content] = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_unused_summary(cls, given: Any) -> Any:
        return given | {"summary": None} if isinstance(given, dict) and given.get("content") else given


class MessageItem(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


Item = Annotated[
    CallItem | CallOutputItem | ReasoningItem | MessageItem,
    FirstOf("a message, function_call, function_call_output or reasoning item"),
]


class FunctionTool(Function):
    type: Literal["function"]


class TextOptions(Verbatim):
    format: Format | None = None


class ReasoningOptions(Verbatim):
    effort: Unchecked[str | None] = None


class ResponsesBody(GenerationBody):
    unsupported: ClassVar[tuple[str, ...]] = (
        *GenerationBody.unsupported,
        "background",
        "conversation",
        "previous_input_messages",
        "previous_response_id",
        "prompt",
        "top_logprobs",
    )

    input: str | Annotated[Items[Item], Sized("item", limits.MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: MaxTokens | None = None
    tools: Annotated[Items[FunctionTool], FEW_TOOLS] | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    metadata: dict[str, Unchecked[str]] | None = None
    truncation: Literal["disabled"] = "disabled"
    chat_template_kwargs: TemplateVariables | None = None

    @classmethod
    def unused(cls, data: Json) -> Collection[str]:
        return () if data.get("max_output_tokens") is None else ("max_tokens",)


def prepare(served: ServedModel, body: ResponsesBody) -> "ResponsesReply":
    limit = body.max_tokens if body.max_output_tokens is None else body.max_output_tokens
    params = body.sampling_params(body.text.format if body.text else None, max_tokens=limit)
    thinking = thinking_variables(body.reasoning.effort if body.reasoning else None)
    conversation = Conversation(
        messages=_messages(body),
        tools=[_tool(tool.given) for tool in body.tools or ()],
        parallel_tool_calls=body.parallel_tool_calls,
        template_variables=thinking | (as_given(body.chat_template_kwargs) or {}),
    )
    choose_tools(conversation, body.tool_choice)
    return ResponsesReply(served.chat_job(conversation, params, body), served.model_name(body.model), body)


def _tool(tool: Json) -> Json:
    return {
        "type": "function",
        "function": {key: value for key, value in tool.items() if key != "type" and value is not None},
    }


def _messages(body: ResponsesBody) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": [body.instructions]}] if body.instructions else []

    def turn_of(role: str) -> Json:
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
        return messages[-1]

    for item in [body.input] if isinstance(body.input, str) else body.input:
        match item:
            case CallItem():
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                turn_of("assistant").setdefault("tool_calls", []).append(call)
            case CallOutputItem():
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text_of(item.output)})
            case ReasoningItem():
                add_reasoning(turn_of("assistant"), text_of(item.content or item.summary or ""))
            case str(content) | MessageItem(role="user", content=content):
                messages.append({"role": "user", "content": text_of(content)})
            case MessageItem():
                role = "assistant" if item.role == "assistant" else "system"  # some templates allow one system turn
                turn_of(role)["content"].append(text_of(item.content))
    for message in messages:
        if message["role"] in ("system", "assistant"):
            message["content"] = "\n\n".join(filter(None, message["content"]))
    return messages


class ResponsesReply(BlocksReply):
    def __init__(self, job: Job, model: str, body: ResponsesBody) -> None:
        super().__init__(job, model, stream=body.stream)
        self._id = new_id("")
        self._sequence_numbers = itertools.count()
        echoed = {"instructions", "max_output_tokens", "tool_choice", "parallel_tool_calls", "temperature", "top_p"}
        self._settings = {name: as_given(getattr(body, name)) for name in (*echoed, "reasoning", "truncation")} | {
            "tools": [tool.given for tool in body.tools or ()],
            "text": as_given(body.text) or {"format": {"type": "text"}},
            "metadata": body.metadata or {},
            "store": False,
        }

    def whole(self) -> Json:
        job, cut = self.job, self.choice.finish_reason == "length"
        return self._response("incomplete" if cut else "completed") | {
            "output": [self._item(block, done=True) for block in self.choice.blocks],
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": job.num_prompt_tokens,
                "input_tokens_details": {"cached_tokens": job.num_cached_tokens, "cache_write_tokens": 0},
                "output_tokens": job.num_output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.choice.num_reasoning_tokens},
                "total_tokens": job.num_prompt_tokens + job.num_output_tokens,
            },
        }

    def encode(self, data: Json) -> bytes:
        return super().encode(data | {"sequence_number": next(self._sequence_numbers)})

    def begin(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield {"type": f"response.{kind}", "response": self._response("in_progress")}

    def open_block(self, block: Block) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block, done=False)}
        if block.kind != "call":
            yield self._within(block, "content_part.added", part=_part(block, ""))

    def extend_block(self, block: Block, text: str) -> Iterator[Json]:
        yield self._within(block, f"{_TEXT_EVENTS[block.kind]}.delta", delta=text)

    def close_block(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield self._within(block, "function_call_arguments.done", name=block.name, arguments=block.text)
        else:
            yield self._within(block, f"{_TEXT_EVENTS[block.kind]}.done", text=block.text)
            yield self._within(block, "content_part.done", part=_part(block, block.text))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block, done=True)}

    def end(self) -> Iterator[Json]:
        response = self.whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def error_events(self, error: ApiError) -> Iterator[bytes]:
        failed = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        yield from map(self.encode, () if self.begun else self.begin())
        yield self.encode({"type": "error", "code": error.code, "message": str(error), "param": None, **error.openai()})
        yield self.encode({"type": "response.failed", "response": failed})

    def _response(self, status: str) -> Json:
        identity = {"id": f"resp_{self._id}", "object": "response", "created_at": self.job.created, "model": self.model}
        return {**identity, "status": status, "error": None, "incomplete_details": None, "output": [], **self._settings}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _item(self, block: Block, *, done: bool) -> Json:
        cut = self.choice.finish_reason == "length" and block is self.choice.blocks[-1]
        item: Json = {
            "id": self._item_id(block),
            "status": "in_progress" if not done else "incomplete" if cut else "completed",
        }
        if block.kind == "call":
            arguments = block.text if done else ""
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": arguments,
            }
        item["content"] = [_part(block, block.text)] if done else []
        return item | (
            {"type": "message", "role": "assistant"}
            if block.kind == "content"
            else {"type": "reasoning", "summary": []}
        )

    def _within(self, block: Block, kind: str, **fields: Any) -> Json:
        place: Json = {"type": f"response.{kind}", "item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        if kind.startswith("output_text"):
            place["logprobs"] = []
        return place | fields


_TEXT_EVENTS = {"content": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"content": "msg", "reasoning": "rs", "call": "fc"}


def _part(block: Block, text: str) -> Json:
    return {"type": _TEXT_EVENTS[block.kind], "text": text} | ({"annotations": []} if block.kind == "content" else {})
