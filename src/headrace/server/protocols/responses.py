"""The requests of /v1/responses and /v1/responses/input_tokens."""

from collections.abc import Collection
from functools import partial
from typing import Annotated, ClassVar, Literal

from headrace.core.schema import Items, Sized, Unchecked, Verbatim
from headrace.frontend.conversation import Conversation
from headrace.server import limits
from headrace.server.json_body import parse_object
from headrace.server.protocols import responses_state
from headrace.server.protocols.common import GenerationBody, Json, as_given, thinking_variables
from headrace.server.protocols.fields import FEW_TOOLS, Format, MaxTokens, NumAlternatives, TemplateVariables
from headrace.server.protocols.responses_items import Item, ItemList, ItemReference, ToolsItem, messages_of
from headrace.server.protocols.responses_reply import ResponsesReply
from headrace.server.protocols.text_logprobs import TextLogprobs
from headrace.server.protocols.tool_choice import ToolChoice, choose_tools
from headrace.server.protocols.tool_kinds import OfferedTools, ResponsesTool
from headrace.server.served_model import ServedModel
from headrace.server.truncation import fit_conversation

_ECHOED = (
    *("instructions", "max_output_tokens", "parallel_tool_calls", "previous_response_id", "reasoning"),
    *("temperature", "tool_choice", "top_logprobs", "top_p", "truncation"),
)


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
        "prompt",
    )

    input: str | Annotated[Items[Item], Sized("item", limits.MAX_MESSAGES)]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: MaxTokens | None = None
    tools: Annotated[Items[ResponsesTool], FEW_TOOLS] | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Items[str] | None = None
    top_logprobs: NumAlternatives = 0
    metadata: dict[str, Unchecked[str]] | None = None
    truncation: Literal["disabled", "auto"] = "disabled"
    chat_template_kwargs: TemplateVariables | None = None

    @classmethod
    def read(cls, data: Json) -> "ResponsesBody":
        goes_on = data.get("previous_response_id") and data.get("input") is None
        return super().read(data | {"input": []} if goes_on else data)

    @classmethod
    def unused(cls, data: Json) -> Collection[str]:
        return () if data.get("max_output_tokens") is None else ("max_tokens",)

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_output_tokens is None else self.max_output_tokens


def prepare(served: ServedModel, body: ResponsesBody) -> ResponsesReply:
    included = body.include or ()
    wants_logprobs = bool(body.top_logprobs) or "message.output_text.logprobs" in included
    params = body.sampling_params(
        body.text.format if body.text else None,
        max_tokens=body.token_limit,
        logprobs=body.top_logprobs if wants_logprobs else None,
    )
    history, items = _history(served, body)
    conversation, tools = _conversation(served, body, items)
    job = served.chat_job(conversation, params, body)
    settings = {name: as_given(getattr(body, name)) for name in _ECHOED} | {
        "tools": [tool.given for tool in body.tools or ()],
        "text": as_given(body.text) or {"format": {"type": "text"}},
        "metadata": body.metadata or {},
    }
    return ResponsesReply(
        job,
        served.model_name(body.model),
        stream=body.stream,
        settings=settings,
        tools=tools,
        logprobs=TextLogprobs(job.generations[0], served.inputs.tokenizer) if wants_logprobs else None,
        packs_thoughts="reasoning.encrypted_content" in included,
        keep=partial(responses_state.keep, served, history) if body.store and served.responses.max_bytes else None,
    )


def count_tokens(served: ServedModel, body: ResponsesBody) -> Json:
    conversation, _ = _conversation(served, body, _history(served, body)[1])
    return {"object": "response.input_tokens", "input_tokens": len(served.chat_prompt(conversation).token_ids)}


def _history(served: ServedModel, body: ResponsesBody) -> tuple[bytes, list[Item]]:
    """The whole conversation, both as it is stored and as items."""
    items = body.input
    if isinstance(items, str):
        items = ItemList.read({"input": [{"role": "user", "content": items}]}).input
    history = responses_state.whole_history(served, body.previous_response_id, items)
    if body.previous_response_id or any(isinstance(item, ItemReference) for item in items):
        items = ItemList.read(parse_object(b'{"input":[%b]}' % history)).input
    return history, items


def _conversation(served: ServedModel, body: ResponsesBody, items: list[Item]) -> tuple[Conversation, OfferedTools]:
    added = [tool for item in items if isinstance(item, ToolsItem) for tool in item.tools]
    tools = OfferedTools([*(body.tools or ()), *added])
    thinking = thinking_variables(body.reasoning.effort if body.reasoning else None)
    conversation = Conversation(
        messages=messages_of(body.instructions, items),
        parallel_tool_calls=body.parallel_tool_calls,
        mm_processor_kwargs=body.mm_processor_kwargs,
        template_variables=thinking | (as_given(body.chat_template_kwargs) or {}),
    )
    choose_tools(conversation, body.tool_choice, tools)
    if body.truncation == "auto":
        conversation = fit_conversation(served, served.detached(conversation, body.cache_salt), body.token_limit)
    return conversation, tools
