"""/api/generate"""

import re
from dataclasses import replace
from typing import Annotated, ClassVar

from headrace.core.errors import RequestError
from headrace.core.sampling_params import SamplingParams
from headrace.core.schema import Items, Sized
from headrace.core.tokenize_params import TokenizeParams
from headrace.frontend.conversation import Conversation
from headrace.frontend.prompts import Prompt, PromptTooLong
from headrace.frontend.reply import Block
from headrace.server import limits
from headrace.server.errors import ApiError
from headrace.server.job import Job
from headrace.server.protocols.common import Json
from headrace.server.protocols.fields import TokenId
from headrace.server.protocols.ollama.bodies import AnswerBody
from headrace.server.protocols.ollama.context import fitted_chat, fitted_text, within_context
from headrace.server.protocols.ollama.images import content_with_images
from headrace.server.protocols.ollama.lines import LinesReply, envelope, rendering
from headrace.server.served_model import ServedModel, num_bytes_of
from headrace.server.truncation import prompt_room
from headrace.text.chat_template import render_as_given
from headrace.text.go_template import to_jinja

_MAX_TEMPLATE_CHARACTERS = 1 << 14
_IMAGE_TAG = re.compile(r"\[img-([0-9]{1,9})\]")
_CONTENTS = ("prompt", "suffix", "images")
# For each way of writing the prompt, the fields that it has no place for.
_CONFLICTS = {"raw": ("system", "template", "context", "suffix"), "suffix": ("images",)}
# A limit that no prompt reaches, so that none is refused for its length before it can be cut.
_WHOLE = TokenizeParams(add_special_tokens=False, truncate_prompt_tokens=limits.MAX_PROMPT_TOKENS)


class OllamaGenerateBody(AnswerBody):
    unsupported: ClassVar[tuple[str, ...]] = (*AnswerBody.unsupported, "width", "height", "steps")

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: Annotated[str, Sized("character", _MAX_TEMPLATE_CHARACTERS)] = ""
    context: Annotated[Items[TokenId], Sized("token id", limits.MAX_DETOKENIZED)] | None = None
    images: Items[str] | None = None
    raw: bool = False

    @classmethod
    def is_empty(cls, data: Json) -> bool:
        return all(data.get(name) in (None, "", []) for name in _CONTENTS)

    @classmethod
    def empty_reply(cls, model: str, done_reason: str) -> Json:
        return envelope(model, done_reason) | {"response": ""}


def prepare(served: ServedModel, body: OllamaGenerateBody) -> "OllamaGenerateReply | Json":
    if not any(getattr(body, name) for name in _CONTENTS):
        return body.empty_reply(body.reply_name(served), "load")
    for name, others in _CONFLICTS.items():
        for other in (other for other in others if getattr(body, name) and getattr(body, other)):
            raise ApiError(400, f"{name} cannot go with {other}. Leave one out.", param=other)
    params, variables = body.params(served), body.template_variables(served)
    num_bytes = sum(map(num_bytes_of, (body.prompt, body.suffix, body.system)))
    served.check_text(num_bytes, num_bytes)
    conversation = None
    if body.suffix and not body.template:
        prompt = _gap_prompt(served, body, params)
    elif body.raw or body.template or not (served.inputs.tokenizer.chat_template or body.system):
        prompt = fitted_text(served, _plain_prompt(served, body), params, body)
    else:
        conversation = _conversation(served, body, variables)
        if body.context:
            prompt = fitted_text(served, _next_turn(served, conversation, body.context), params, body)
        else:
            prompt = fitted_chat(served, conversation, params, body)
    if body.only_renders:
        return rendering(body.reply_name(served), prompt) | {"response": ""}
    params = within_context(params, prompt, served, body)
    job = served.reply_job(prompt, params, conversation) if conversation else served.prompts_job([prompt], params)
    return OllamaGenerateReply(job, served, body, prompt)


def _conversation(served: ServedModel, body: OllamaGenerateBody, variables: Json) -> Conversation:
    """Clients send their system prompt with each turn, although the context has it."""
    messages = [{"role": "user", "content": content_with_images(body.prompt, body.images or (), "images")}]
    if body.system and body.system.strip() not in served.inputs.tokenizer.decode(_context_ids(served, body)):
        messages.insert(0, {"role": "system", "content": body.system})
    conversation = Conversation(
        messages=messages, template_variables=variables, mm_processor_kwargs=body.mm_processor_kwargs
    )
    return served.detached(conversation, body.cache_salt)


def _context_ids(served: ServedModel, body: OllamaGenerateBody) -> list[int]:
    return served.inputs.prompts.token_ids(body.context or [], "context")


def _next_turn(served: ServedModel, conversation: Conversation, context: list[int]) -> Prompt:
    """`context` ends with an answer. What a template writes after one is what follows two different answers alike."""

    def after(answer: str) -> Prompt:
        earlier = [{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}]
        return served.chat_prompt(replace(conversation, messages=[*earlier, *conversation.messages]), _WHOLE)

    prompt, other = after("a"), after("b")
    pairs = zip(reversed(prompt.token_ids), reversed(other.token_ids), strict=False)
    num_shared = next((count for count, (one, another) in enumerate(pairs) if one != another), len(prompt.token_ids))
    return _after_context(served, context, prompt, len(prompt.token_ids) - num_shared)


def _after_context(served: ServedModel, context: list[int], prompt: Prompt, num_replaced: int) -> Prompt:
    """The prompt with `context` in place of its first tokens."""
    token_ids = served.inputs.prompts.token_ids(context, "context") + prompt.token_ids[num_replaced:]
    shift = len(context) - num_replaced
    return replace(
        prompt,
        token_ids=token_ids,
        text=served.inputs.tokenizer.decode(token_ids),
        num_lasting_tokens=prompt.num_lasting_tokens and prompt.num_lasting_tokens + shift,
        media=tuple(medium.moved(shift) for medium in prompt.media),
    )


def _plain_prompt(served: ServedModel, body: OllamaGenerateBody) -> Prompt:
    """Without the model's chat template. It begins with one BOS, whether or not the client wrote that."""
    prompts = served.inputs.prompts
    text = _templated(served, body) if body.template else body.prompt
    prompt = prompts.read(_with_images(served, text, body) if body.images else text, _WHOLE)
    leading = prompts.added_ids[0]
    has_leading = prompt.token_ids[: len(leading)] == leading
    if has_leading and not body.context:
        return prompt
    return _after_context(served, body.context or leading, prompt, len(leading) * has_leading)


def _templated(served: ServedModel, body: OllamaGenerateBody) -> str:
    """The request's template takes the place of the Modelfile's, and is read as that would be."""
    system = body.system or served.inputs.tokenization.usual_system
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": body.prompt}]
    variables = body.template_variables(served) | {"suffix": body.suffix}
    try:
        text = render_as_given(to_jinja(body.template), messages, variables)
    except (ValueError, RequestError) as error:
        reason = str(error).rpartition(". ")[0] or str(error)  # without a remedy that is for chat templates
        message = f"template cannot be used: {reason}. Leave it out, or write the whole prompt and set raw."
        raise ApiError(400, message, param="template") from None
    served.check_text(0, num_bytes_of(text))
    return text


def _with_images(served: ServedModel, text: str, body: OllamaGenerateBody) -> Json:
    """[img-0] stands for the first image. A text without such tags must have the model's own placeholders."""
    images = body.images or []
    parts = content_with_images("", images, "images")
    conversation = served.detached(Conversation(messages=[{"content": parts}]), body.cache_salt)
    assert conversation.attachments
    media = list(conversation.attachments.by_word.values())
    served.inputs.media.check(media)
    order = [int(number) for number in _IMAGE_TAG.findall(text)] or list(range(len(media)))
    if sorted(order) != list(range(len(media))):
        raise RequestError(f"There are {len(media)} images, so the prompt must have one tag for each, from [img-0] on.")
    placeholders = served.inputs.media.found.tower.placeholders
    by_modality: dict[str, list[str]] = {}
    for number in order:
        by_modality.setdefault(media[number].modality, []).append(media[number].source)
    return {
        "prompt": _IMAGE_TAG.sub(lambda tag: placeholders[media[int(tag[1])].modality], text),
        "multi_modal_data": by_modality,
        "mm_processor_kwargs": body.mm_processor_kwargs,
        "cache_salt": conversation.attachments.cache_salt,
    }


def _gap_prompt(served: ServedModel, body: OllamaGenerateBody, params: SamplingParams) -> Prompt:
    """A file that is too long loses the text that is farthest from the gap. Ollama too passes over `system` here."""
    prompts, may_cut = served.inputs.prompts, body.truncate and body.shift
    room = prompt_room(served, params.max_tokens, body.options.context_length(served))
    try:
        prompt = prompts.read({"prompt": body.prompt, "suffix": body.suffix})
    except PromptTooLong:
        if not may_cut:
            raise
        prompt = None
    if prompt is None or (may_cut and len(prompt.token_ids) > room):
        prompt, _ = prompts.read_project(body.prompt, body.suffix, (), room)
    if body.context:
        prompt = _after_context(served, body.context, prompt, len(prompts.added_ids[0]))
    return fitted_text(served, replace(prompt, text=served.inputs.tokenizer.decode(prompt.token_ids)), params, body)


class OllamaGenerateReply(LinesReply):
    def __init__(self, job: Job, served: ServedModel, body: OllamaGenerateBody, prompt: Prompt) -> None:
        super().__init__(job, served, body)
        self._prompt = None if body.raw else prompt

    def show(self, content: str, thinking: str, calls: list[Block]) -> Json:
        return {"response": content} | ({"thinking": thinking} if thinking else {})

    def ending(self) -> Json:
        """The context leaves out the tokens of images, which mean nothing without their pixels."""
        if self._prompt is None:
            return super().ending()
        context = list(self._prompt.token_ids)
        for medium in reversed(self._prompt.media):
            del context[medium.items[0].start : medium.items[-1].end]
        answer = [token for token in self.choice.output.token_ids if token not in self.end_ids]
        return super().ending() | {"context": context + answer}
