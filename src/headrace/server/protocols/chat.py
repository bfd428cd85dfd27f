"""/v1/chat/completions"""

from typing import Annotated, ClassVar, Literal

from headrace.core.outputs import CompletionOutput, Logprob
from headrace.core.schema import Items, Sized, Unchecked
from headrace.frontend.conversation import Conversation
from headrace.frontend.outputs import Progress
from headrace.frontend.reply import Block, Choice
from headrace.server import limits
from headrace.server.job import Job
from headrace.server.protocols.choices import ChoicesBody, ChoicesReply
from headrace.server.protocols.common import Json, as_given, finite, thinking_variables
from headrace.server.protocols.fields import FEW_TOOLS, Messages, NumAlternatives, TemplateVariables
from headrace.server.protocols.tool_choice import ToolChoice, choose_tools
from headrace.server.protocols.tool_kinds import ChatTool, OfferedTools, custom_input
from headrace.server.served_model import ServedModel


class ChatBody(ChoicesBody):
    unsupported: ClassVar[tuple[str, ...]] = (
        *ChoicesBody.unsupported,
        "add_special_tokens",
        "audio",
        "echo",
        "function_call",
        "functions",
        "web_search_options",
    )

    messages: Messages
    tools: Annotated[Items[ChatTool], FEW_TOOLS] | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: NumAlternatives = 0
    modalities: Annotated[Items[Literal["text"]], Sized("modality", 1)] | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    documents: list[Unchecked[dict[str, str]]] | None = None
    chat_template_kwargs: TemplateVariables | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @classmethod
    def read(cls, data: Json) -> "ChatBody":
        if isinstance(data.get("tools"), list):
            limits.check_tool_bytes(data["tools"])  # like every size, before what is inside
        return super().read(data)


def prepare(served: ServedModel, body: ChatBody) -> "ChatReply":
    params = body.sampling_params(
        body.response_format,
        n=body.n,
        max_tokens=body.token_limit(None),
        logprobs=body.top_logprobs if body.logprobs or body.top_logprobs else None,
        logprob_token_ids=body.logprob_token_ids,
        prompt_logprobs=body.prompt_logprobs,
    )
    variables = {**thinking_variables(body.reasoning_effort), "documents": body.documents}
    conversation = Conversation(
        messages=[message.given for message in body.messages],
        parallel_tool_calls=body.parallel_tool_calls,
        template_variables=variables | (as_given(body.chat_template_kwargs) or {}),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        mm_processor_kwargs=body.mm_processor_kwargs,
    )
    tools = OfferedTools(body.tools or ())
    choose_tools(conversation, body.tool_choice, tools)
    return ChatReply(served.chat_job(conversation, params, body), served, body, tools)


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, job: Job, served: ServedModel, body: ChatBody, tools: OfferedTools) -> None:
        super().__init__(job, served, body)
        self._tools = tools
        self._held_calls: dict[int, list[Block]] = {}  # by choice
        self._num_alternatives = body.top_logprobs if body.top_logprobs >= 0 and not body.logprob_token_ids else None
        self._shows_reasoning = body.include_reasoning

    def whole(self) -> Json:
        """vLLM shows the prompt's ids and scores at the top of a chat reply."""
        whole = super().whole()
        moved = ("prompt_token_ids", "prompt_logprobs")
        return whole | {key: choice.pop(key) for choice in whole["choices"] for key in moved if key in choice}

    def whole_fields(self, choice: Choice) -> Json:
        content, reasoning = choice.text_of("content"), choice.text_of("reasoning")
        message: Json = {"role": "assistant", "content": content or (None if choice.calls or reasoning else "")}
        if reasoning and self._shows_reasoning:
            message["reasoning"] = message["reasoning_content"] = reasoning  # clients are split between the two
        if choice.calls:
            message["tool_calls"] = [self._call(choice, block, block.text) for block in choice.calls]
        return {"message": message, "logprobs": self._logprobs(choice.output)}

    def chunk_fields(self, progress: Progress, *, first: bool) -> Json | None:
        delta: Json = {"role": "assistant", "content": ""} if first else {}
        calls: dict[int, Json] = {}
        held = self._held_calls.setdefault(progress.choice.index, [])  # a custom tool's input is sent once it is whole
        for block, is_new, text in progress.edits:
            if block.kind == "content":
                delta["content"] = delta.get("content", "") + text
            elif block.kind == "call" and self._tools.callee(block.name).is_custom:
                held += [block] * is_new
            elif block.kind == "call":
                fragment = self._call(progress.choice, block, "") if is_new else {"function": {"arguments": ""}}
                call = calls.setdefault(block.call_index, {"index": block.call_index, **fragment})
                call["function"]["arguments"] += text
            elif self._shows_reasoning:
                delta["reasoning"] = delta["reasoning_content"] = text
        while held and (progress.delta.finished() or any(edit.block.index > held[0].index for edit in progress.edits)):
            block = held.pop(0)
            calls[block.call_index] = {"index": block.call_index, **self._call(progress.choice, block, block.text)}
        if calls:
            delta["tool_calls"] = [calls[index] for index in sorted(calls)]
        logprobs = self._logprobs(progress.delta)
        wanted = delta or logprobs or progress.delta.finished() or self.body.return_token_ids
        return {"delta": delta, "logprobs": logprobs} if wanted else None

    def _logprobs(self, output: CompletionOutput) -> Json | None:
        if output.logprobs is None:
            return None
        content = []
        for token, step in zip(output.token_ids, output.logprobs, strict=True):
            best = sorted(step, key=lambda other: (-step[other].logprob, other))[: self._num_alternatives]
            content.append(self._entry(token, step[token]) | {"top_logprobs": [self._entry(t, step[t]) for t in best]})
        return {"content": content}

    def _entry(self, token: int, entry: Logprob) -> Json:
        return {
            "token": self.token_text(token),
            "logprob": finite(entry.logprob),
            "bytes": list(self.token_bytes(token)),
        }

    def _call(self, choice: Choice, block: Block, arguments: str) -> Json:
        if self._tools.callee(block.name).is_custom:
            custom = {"name": block.name, "input": custom_input(arguments, is_cut=choice.is_cut_in(block))}
            return {"id": block.call_id, "type": "custom", "custom": custom}
        return {"id": block.call_id, "type": "function", "function": {"name": block.name, "arguments": arguments}}
