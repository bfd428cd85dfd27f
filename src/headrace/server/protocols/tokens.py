"""vLLM's /tokenize, /detokenize and /tokenizer_info."""

from typing import ClassVar

from headrace.core.errors import RequestError
from headrace.core.schema import Items, Unchecked
from headrace.frontend.conversation import Conversation
from headrace.server import limits
from headrace.server.protocols.common import Body, Json, as_given, thinking_variables
from headrace.server.protocols.fields import MediaSettings, Messages, TemplateVariables, TokenId, Tool
from headrace.server.served_model import ServedModel


class TokenizeBody(Body):
    unsupported: ClassVar[tuple[str, ...]] = ("chat_template",)

    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    tools: list[Unchecked[Tool]] | None = None  # nothing will be called, so only the template reads them
    reasoning_effort: str | None = None
    documents: list[Unchecked[dict[str, str]]] | None = None
    chat_template_kwargs: TemplateVariables | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    mm_processor_kwargs: MediaSettings | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: Items[TokenId]


def tokenize(served: ServedModel, body: TokenizeBody) -> Json:
    tokenizer = served.inputs.tokenizer
    if body.messages is not None:
        variables = {**thinking_variables(body.reasoning_effort), "documents": body.documents}
        conversation = Conversation(
            messages=[message.given for message in body.messages],
            tools=body.tools or [],
            template_variables=variables | (as_given(body.chat_template_kwargs) or {}),
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            mm_processor_kwargs=body.mm_processor_kwargs,
        )
        tokens = served.chat_prompt(conversation).token_ids
        # For messages it is off by default, since the template writes any BOS.
        if body.add_special_tokens and "add_special_tokens" in body.model_fields_set:
            leading, trailing = served.inputs.prompts.added_ids
            tokens = [*leading, *tokens, *trailing]
    elif body.prompt is not None:
        served.check_text(len(body.prompt.encode()))
        tokens = tokenizer.encode(body.prompt, body.add_special_tokens)
    else:
        raise RequestError("There is nothing to tokenize. Add a prompt or messages.")
    spelled = tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": served.inputs.max_length,
        "tokens": tokens,
        "token_strs": spelled,
    }


def detokenize(served: ServedModel, body: DetokenizeBody) -> Json:
    limits.at_most("tokens", len(body.tokens), max(limits.MAX_DETOKENIZED, served.inputs.max_model_len))
    return {"prompt": served.inputs.tokenizer.decode(served.inputs.prompts.token_ids(body.tokens, "tokens"))}


def tokenizer_info(served: ServedModel) -> Json:
    tokenizer = served.inputs.tokenizer
    named = {"bos_token": None, "eos_token": None, "pad_token": None, **tokenizer.special_tokens_map}
    return {**named, "chat_template": tokenizer.chat_template, "model_max_length": served.inputs.max_length}
