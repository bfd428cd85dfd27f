"""Fits a prompt to `num_ctx` and to the model's context, as `truncate` and `shift` allow."""

from dataclasses import replace

from headrace.core.log import log_rarely
from headrace.core.sampling_params import SamplingParams
from headrace.core.tokenize_params import TokenizeParams
from headrace.frontend.conversation import Conversation
from headrace.frontend.prompts import Prompt, PromptTooLong
from headrace.server.protocols.ollama.bodies import AnswerBody
from headrace.server.served_model import ServedModel
from headrace.server.truncation import fit_conversation, prompt_room

_NOTICE = "A prompt is shortened to fit a context of %d tokens. With truncate false it would be refused."


def fitted_chat(served: ServedModel, conversation: Conversation, params: SamplingParams, body: AnswerBody) -> Prompt:
    """Unless the request forbids it, a conversation that is too long loses its oldest turns, as in Ollama."""
    conversation = served.detached(conversation, body.cache_salt)
    context = body.options.context_length(served)
    try:
        prompt = served.chat_prompt(conversation)
    except PromptTooLong:
        if not body.truncate:
            raise
    else:
        if not body.truncate or len(prompt.token_ids) <= prompt_room(served, params.max_tokens, context):
            return _checked(prompt, context, body)
    log_rarely(_NOTICE, context)
    shorter = fit_conversation(served, conversation, params.max_tokens, context, may_cut=body.shift)
    prompt = served.chat_prompt(shorter)
    return _checked(prompt, served.inputs.prompts.max_length if body.shift else context, body)


def fitted_text(served: ServedModel, prompt: Prompt, params: SamplingParams, body: AnswerBody) -> Prompt:
    """A prompt that is too long keeps its first `num_keep` tokens, and its end."""
    context = body.options.context_length(served)
    room = prompt_room(served, params.max_tokens, context)
    if body.truncate and body.shift and len(prompt.token_ids) > room:
        log_rarely(_NOTICE, context)
        num_kept = room if body.options.num_keep < 0 else body.options.num_keep
        num_leading = min(room - 1, num_kept + len(served.inputs.prompts.added_ids[0]))
        prompt = served.inputs.prompts.truncate(prompt, TokenizeParams(truncate_prompt_tokens=room), num_leading)
        prompt = replace(prompt, text=served.inputs.tokenizer.decode(prompt.token_ids))
    return _checked(prompt, context, body)


def within_context(params: SamplingParams, prompt: Prompt, served: ServedModel, body: AnswerBody) -> SamplingParams:
    """Where Ollama would shift its context to go on past `num_ctx`, the output goes on to the model's own."""
    if body.shift:
        return params
    room = max(0, body.options.context_length(served) - len(prompt.token_ids))
    limit = room if params.max_tokens is None else min(room, params.max_tokens)
    return replace(params, max_tokens=limit, min_tokens=min(limit, params.min_tokens))


def _checked(prompt: Prompt, context: int, body: AnswerBody) -> Prompt:
    """With the request's salt."""
    if (length := len(prompt.token_ids)) > context:
        remedy = "Shorten the prompt" + ", or raise options.num_ctx" * (context == body.options.num_ctx)
        message = f"The prompt has {length} tokens, but the maximum context length is {context} tokens. {remedy}."
        raise PromptTooLong(message, length, context)
    return replace(prompt, cache_salt=body.cache_salt)
