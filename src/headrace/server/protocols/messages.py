"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

import hashlib
from collections.abc import Collection, Iterator
from typing import Annotated, ClassVar, Literal

import msgspec
import pydantic

from headrace.core.checks import Range
from headrace.core.schema import FirstOf, Items, OrEmpty, Schema, Sized, Truthy, Unchecked, Verbatim, Within
from headrace.frontend.conversation import Conversation
from headrace.frontend.reply import Block, new_id
from headrace.server import limits
from headrace.server.errors import ApiError
from headrace.server.job import Job
from headrace.server.protocols.blocks import BlocksReply
from headrace.server.protocols.common import GenerationBody, Json, as_given
from headrace.server.protocols.fields import FEW_TOOLS, Format, MaxTokens, Stops, TemplateVariables
from headrace.server.protocols.messages_blocks import Turn, messages_of
from headrace.server.protocols.messages_tools import (
    AnyCallableTool,
    AnyCountedTool,
    CountedTool,
    HostedTool,
    ToolChangeBlock,
    as_function,
    tools_after,
)
from headrace.server.protocols.tool_kinds import note_hosted, refuse_hosted
from headrace.server.served_model import ServedModel
from headrace.text.message_schema import Content, text_of

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class ToolMode(Schema):
    type: Literal["auto", "none", "any"]
    disable_parallel_tool_use: Truthy = False


class ForcedTool(Schema):
    type: Literal["tool"]
    name: Unchecked[str]  # it is looked for among the tools


_ToolChoice = Annotated[
    Annotated[ToolMode | ForcedTool, FirstOf("of type auto, none, any, or tool with a name")] | None,
    pydantic.BeforeValidator(lambda given: None if given == {} else given),
]


class Thinking(Verbatim):
    type: Unchecked[Literal["enabled", "adaptive", "disabled", "between_tools"]] = "enabled"
    budget_tokens: Annotated[int, Within(Range(int, 0))] | None = None


class OutputConfig(Schema):
    format: OrEmpty[Format] = None
    effort: Unchecked[str | None] = None


class _ConversationBody(GenerationBody):
    unsupported: ClassVar[tuple[str, ...]] = (*GenerationBody.unsupported, "container", "mcp_servers")

    messages: Annotated[Items[Turn], Sized("message", limits.MAX_MESSAGES, may_be_empty=False)]
    system: Content | None = None
    tool_choice: _ToolChoice = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: TemplateVariables | None = None


class CountBody(_ConversationBody):
    tools: Annotated[Items[AnyCountedTool], FEW_TOOLS] | None = None

    @classmethod
    def unused(cls, data: Json) -> Collection[str]:
        return GenerationBody.model_fields.keys() - {"model", "mm_processor_kwargs"}


class MessagesBody(_ConversationBody):
    max_tokens: MaxTokens
    tools: Annotated[Items[AnyCallableTool], FEW_TOOLS] | None = None
    stop_sequences: Stops | None = None
    output_format: Format | None = None

    @classmethod
    def unused(cls, data: Json) -> Collection[str]:
        config = data.get("output_config")
        overruled = {
            "stop": data.get("stop_sequences"),
            "output_format": isinstance(config, dict) and config.get("format"),
        }
        return [name for name, is_overruled in overruled.items() if is_overruled]


def prepare(served: ServedModel, body: MessagesBody) -> "MessagesReply":
    response_format = (body.output_config.format if body.output_config else None) or body.output_format
    params = body.sampling_params(response_format, stop=body.stop_sequences or body.stop)
    job = served.chat_job(_conversation(body), params, body)
    return MessagesReply(job, served.model_name(body.model), stream=body.stream)


def count_tokens(served: ServedModel, body: CountBody) -> Json:
    return {"input_tokens": len(served.chat_prompt(_conversation(body)).token_ids)}


def _conversation(body: CountBody | MessagesBody) -> Conversation:
    messages = [{"role": "system", "content": text_of(body.system)}] if body.system else []
    for index, turn in enumerate(body.messages):
        messages += messages_of(turn, f"messages[{index}]")
    thinking: Json = {}
    if body.thinking and body.thinking.given:
        thinking["enable_thinking"] = body.thinking.type not in ("disabled", "between_tools")
    if body.output_config and body.output_config.effort:  # in this API it does not turn thinking on
        thinking["reasoning_effort"] = body.output_config.effort
    changes = [block for turn in body.messages for block in turn.blocks if isinstance(block, ToolChangeBlock)]
    tools = tools_after(changes, body.tools or ())
    hosted = [tool for tool in tools if isinstance(tool, HostedTool)]
    note_hosted([tool.type for tool in hosted])
    conversation = Conversation(
        messages=messages,
        tools=[as_function(tool) for tool in tools if isinstance(tool, CountedTool)],
        template_variables=thinking | (as_given(body.chat_template_kwargs) or {}),
        mm_processor_kwargs=body.mm_processor_kwargs,
        max_thought_tokens=body.thinking.budget_tokens if body.thinking else None,
        continue_final_message=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
    )
    match choice := body.tool_choice:
        case ToolMode(type="any") if hosted and not conversation.tools:
            raise refuse_hosted(hosted[0].type)
        case ForcedTool() if any(tool.name == choice.name for tool in hosted):
            raise refuse_hosted(choice.name)
        case ToolMode():
            conversation.tool_choice = "required" if choice.type == "any" else choice.type
            conversation.parallel_tool_calls = not choice.disable_parallel_tool_use
        case ForcedTool():
            conversation.force_call(choice.name)
    return conversation


class MessagesReply(BlocksReply):
    def __init__(self, job: Job, model: str, *, stream: bool) -> None:
        super().__init__(job, model, stream=stream)
        self._identity = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def whole(self) -> Json:
        content = [_content(block, block.text) for block in self.choice.blocks]
        return {**self._identity, "content": content, **self._ending(), "usage": self._usage()}

    def begin(self) -> Iterator[Json]:
        """It is not yet known how much is cached, so this counts the whole prompt as input. The last usage holds."""
        message: Json = {
            **self._identity,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }
        yield {"type": "message_start", "message": message}

    def heartbeat(self) -> Json:
        return {"type": "ping"}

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
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _signature(block.text)}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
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


def _signature(thought: str) -> str:
    """It is never checked. Clients drop a thought that has none, or send it back as the answer's text."""
    return hashlib.sha256(thought.encode()).hexdigest()


def _content(block: Block, text: str) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": text and _signature(text)}
    try:
        arguments = msgspec.json.decode(text, type=dict)
    except (msgspec.DecodeError, RecursionError):  # cut short, or not yet begun
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
