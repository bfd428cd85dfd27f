"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator
from typing import Any, ClassVar

import msgspec

from headrace.frontend.conversation import Conversation
from headrace.frontend.reply import Block, new_id
from headrace.server import limits
from headrace.server.errors import ApiError
from headrace.server.job import Job
from headrace.server.protocols.blocks import BlocksReply
from headrace.server.protocols.common import GenerationBody, Json, check
from headrace.server.served_model import ServedModel
from headrace.text.messages import text_of

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class CountBody(GenerationBody):
    unsupported: ClassVar[tuple[str, ...]] = (*GenerationBody.unsupported, "container", "mcp_servers")

    messages: list[Any]
    system: str | list[Any] | None = None
    tools: list[Any] | None = None
    tool_choice: Json | None = None
    thinking: Json | None = None
    chat_template_kwargs: Json | None = None


class MessagesBody(CountBody):
    max_tokens: int
    stop_sequences: list[Any] | None = None
    output_config: Json | None = None
    output_format: Json | None = None


def prepare(service: ServedModel, body: MessagesBody) -> "MessagesReply":
    response_format = (body.output_config or {}).get("format") or body.output_format
    params = body.sampling_params(response_format, max_tokens=body.max_tokens, stop=body.stop_sequences or body.stop)
    job = service.chat_job(_conversation(body), params, body)
    return MessagesReply(job, service.model_name(body.model), stream=body.stream)


def count_tokens(service: ServedModel, body: CountBody) -> Json:
    return {"input_tokens": len(service.chat_prompt(_conversation(body)).token_ids)}


def _conversation(body: CountBody) -> Conversation:
    limits.at_most("messages", len(body.messages), limits.MAX_MESSAGES)
    if not body.messages:
        check.refuse("messages", body.messages, "a list of at least one message")
    messages = [{"role": "system", "content": text_of("system", body.system)}] if body.system else []
    for index, message in enumerate(body.messages):
        messages += _turns(f"messages[{index}]", message)
    thinking = {"enable_thinking": body.thinking.get("type") != "disabled"} if body.thinking else {}
    conversation = Conversation(
        messages=messages,
        tools=list(map(_tool, body.tools or ())),
        template_variables=thinking | (body.chat_template_kwargs or {}),
        continue_final_message=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
    )
    match choice := body.tool_choice or {"type": "auto"}:
        case {"type": "auto" | "none" | "any" as mode}:
            conversation.tool_choice = "required" if mode == "any" else mode
            conversation.parallel_tool_calls = not choice.get("disable_parallel_tool_use")
        case {"type": "tool", "name": name}:
            conversation.force_call(name)
        case _:
            check.refuse("tool_choice", choice, "of type auto, none, any, or tool with a name")
    return conversation


def _tool(tool: Any) -> Json:
    if not isinstance(tool, dict) or "input_schema" not in tool:
        check.refuse("a tool", tool, "an object with a name and an input_schema")
    names = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
    return {"type": "function", "function": {ours: tool[theirs] for theirs, ours in names.items() if theirs in tool}}


def _turns(name: str, message: Any) -> list[Json]:
    """Tool results become turns of their own, before the rest of their message."""
    if not isinstance(message, dict) or message.get("role") not in ("user", "assistant", "system"):
        check.refuse(name, message, "an object with the role user or assistant")
    content = message.get("content")
    turn: Json = {"role": message["role"]}
    results: list[Json] = []
    texts: list[Any] = []
    for block in content if isinstance(content, list) else [content]:
        match block:
            case {"type": "tool_use", "name": function, **rest}:
                call = {"name": function, "arguments": rest.get("input")}
                turn.setdefault("tool_calls", []).append({"id": rest.get("id"), "type": "function", "function": call})
            case {"type": "tool_result", **rest}:
                results.append(
                    {"role": "tool", "tool_call_id": rest.get("tool_use_id"), "content": rest.get("content") or ""}
                )
            case {"type": "thinking", "thinking": thought}:
                turn["reasoning_content"] = text_of(name, thought)
            case {"type": "redacted_thinking"}:
                pass
            case _:
                texts.append(block)
    return results if results and not texts else [*results, turn | {"content": text_of(f"{name}.content", texts)}]


class MessagesReply(BlocksReply):
    def __init__(self, job: Job, model: str, *, stream: bool) -> None:
        super().__init__(job, model, stream=stream)
        self._identity = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def whole(self) -> Json:
        content = [_content(block, block.text) for block in self.choice.blocks]
        return {**self._identity, "content": content, **self._ending(), "usage": self._usage()}

    def begin(self) -> Iterator[Json]:
        message: Json = {
            **self._identity,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }
        yield {"type": "message_start", "message": message}

    def open_block(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}

    def extend_block(self, block: Block, text: str) -> Iterator[Json]:
        deltas = {
            "content": ("text", "text"),
            "reasoning": ("thinking", "thinking"),
            "call": ("input_json", "partial_json"),
        }
        kind, key = deltas[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": f"{kind}_delta", key: text}}

    def close_block(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def error_events(self, error: ApiError) -> Iterator[bytes]:
        yield self.encode(error.anthropic())

    def _ending(self) -> Json:
        if isinstance(stop := self.choice.output.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": _STOP_REASONS[str(self.choice.finish_reason)], "stop_sequence": None}

    def _usage(self) -> Json:
        """Here the input's cached tokens are counted apart from the rest."""
        job = self.job
        return {
            "input_tokens": job.num_prompt_tokens - job.num_cached_tokens,
            "cache_read_input_tokens": job.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": job.num_output_tokens,
        }


def _content(block: Block, text: str) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    try:
        arguments = msgspec.json.decode(text, type=dict)
    except (msgspec.DecodeError, RecursionError):  # cut short, or not yet begun
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
