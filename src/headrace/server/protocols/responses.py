"""/v1/responses, without stored state: each request brings its whole conversation."""

import itertools
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from headrace.frontend.conversation import Conversation
from headrace.frontend.reply import Block, new_id
from headrace.server import limits
from headrace.server.errors import ApiError
from headrace.server.job import Job
from headrace.server.protocols.blocks import BlocksReply
from headrace.server.protocols.chat import choose_tools
from headrace.server.protocols.common import GenerationBody, Json, check, thinking_variables
from headrace.server.served_model import ServedModel
from headrace.text.messages import text_of


class ResponsesBody(GenerationBody):
    unsupported: ClassVar[tuple[str, ...]] = (
        *GenerationBody.unsupported,
        "background",
        "conversation",
        "previous_response_id",
        "prompt",
        "top_logprobs",
    )

    input: str | list[Any]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Any] | None = None
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json | None = None
    reasoning: Json | None = None
    metadata: Json | None = None
    truncation: Literal["disabled"] = "disabled"
    chat_template_kwargs: Json | None = None


def prepare(service: ServedModel, body: ResponsesBody) -> "ResponsesReply":
    limit = body.max_tokens if body.max_output_tokens is None else body.max_output_tokens
    params = body.sampling_params((body.text or {}).get("format"), max_tokens=limit)
    conversation = Conversation(
        messages=_messages(body),
        tools=list(map(_tool, body.tools or ())),
        parallel_tool_calls=body.parallel_tool_calls,
        template_variables=thinking_variables((body.reasoning or {}).get("effort")) | (body.chat_template_kwargs or {}),
    )
    choose_tools(conversation, body.tool_choice)
    return ResponsesReply(service.chat_job(conversation, params, body), service.model_name(body.model), body)


def _tool(tool: Any) -> Json:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        check.refuse("a tool", tool, "of type function")
    return {
        "type": "function",
        "function": {key: value for key, value in tool.items() if key != "type" and value is not None},
    }


def _messages(body: ResponsesBody) -> list[Json]:
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    limits.at_most("input items", len(items), limits.MAX_MESSAGES)
    messages: list[Json] = [{"role": "system", "content": [body.instructions]}] if body.instructions else []

    def turn_of(role: str) -> Json:
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
        return messages[-1]

    for index, item in enumerate(items):
        name = f"input[{index}]"
        match item:
            case {"type": "function_call", "name": function, "arguments": arguments}:
                call = {
                    "id": item.get("call_id"),
                    "type": "function",
                    "function": {"name": function, "arguments": arguments},
                }
                turn_of("assistant").setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "output": output}:
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
            case {"type": "reasoning"}:
                turn_of("assistant")["reasoning_content"] = text_of(
                    name, item.get("content") or item.get("summary") or ""
                )
            case {"role": "system" | "developer" | "assistant" as role, "content": content}:
                turn = turn_of("assistant" if role == "assistant" else "system")  # some templates allow one system turn
                turn["content"].append(text_of(name, content))
            case {"role": "user", "content": content}:
                messages.append({"role": "user", "content": content})
            case _:
                check.refuse(name, item, "a message, function_call, function_call_output or reasoning item")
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
        self._settings = {name: getattr(body, name) for name in (*echoed, "reasoning", "truncation")} | {
            "tools": body.tools or [],
            "text": body.text or {"format": {"type": "text"}},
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
