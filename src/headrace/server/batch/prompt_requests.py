"""Makes a request of a prompt from a user's file, with the system message, schema or labels of the flags."""

import unicodedata
from typing import Any

from headrace.core.checks import show
from headrace.core.errors import RequestError
from headrace.server.batch.options import BatchOptions
from headrace.server.protocols.common import Json

_RAW_MAX_TOKENS = 256


def request_for(prompt: Any, options: BatchOptions, defaults: Json, pooling_url: str | None) -> Json:
    """`prompt` is a cell's value. `pooling_url` is the route of a model that does not generate."""
    if type(prompt) in (int, float):
        prompt = str(prompt)
    messages = prompt if _are_messages(prompt) else None
    if messages is None:
        if prompt in (None, []) or (isinstance(prompt, str) and not prompt.strip()):
            raise RequestError("The prompt is empty. Fill it in, or remove the row.")
        if not isinstance(prompt, str):
            raise RequestError(f"The prompt must be text or a list of messages, but is {show(prompt)}.")
        messages = [{"role": "user", "content": prompt}] if options.chat else None
    if messages and options.system_message is not None:
        messages = [{"role": "system", "content": options.system_message}, *messages]
    if options.labels:
        if messages:
            return {"url": "/classify", "body": {"messages": messages, "labels": options.labels}}
        return {"url": "/classify", "body": {"input": prompt, "labels": _as_next_words(options.labels, prompt)}}
    body: Json = {}
    if options.json_schema is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": options.json_schema}}
    if messages:
        return {"url": "/v1/chat/completions", "body": body | {"messages": messages}}
    if pooling_url and not body:
        return {"url": pooling_url, "body": {"input": prompt}}
    body["max_tokens"] = defaults.get("max_tokens", _RAW_MAX_TOKENS)
    return {"url": "/v1/completions", "body": body | {"prompt": prompt}}


def _as_next_words(labels: list[str], prompt: str) -> list[str]:
    """The route joins a label to the text as it is, and a flag's labels seldom bring the space between them."""
    if prompt[-1].isspace() or any(label[0].isspace() for label in labels) or _is_wide(prompt[-1]):
        return labels
    return [f" {label}" for label in labels]


def _is_wide(character: str) -> bool:
    """As in Chinese and Japanese, which are written without spaces."""
    return unicodedata.east_asian_width(character) in ("W", "F")


def _are_messages(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(isinstance(message, dict) for message in prompt)
