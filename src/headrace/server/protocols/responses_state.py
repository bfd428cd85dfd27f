"""What the Responses API does with stored responses: it goes on from them, shows them and deletes them."""

import re
from collections.abc import Sequence

import msgspec

from headrace.core.checks import show
from headrace.frontend.prompts import PromptTooLong
from headrace.server import limits
from headrace.server.errors import ApiError
from headrace.server.protocols.common import Json
from headrace.server.protocols.responses_items import Item, ItemReference
from headrace.server.response_store import ResponseStore, StoredResponse
from headrace.server.served_model import ServedModel

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9]+")  # it holds the id of its response


def find(store: ResponseStore, tenant: int, response_id: str, param: str | None = None) -> StoredResponse:
    """Another key's response looks like one that never was."""
    if stored := store.get(tenant, response_id):
        return stored
    raise ApiError(
        404,
        f"The response {show(response_id)} is not found. It was never stored, or the server has restarted or has "
        "dropped it to make room. Send the whole conversation as input.",
        param=param,
        code="previous_response_not_found" if param else None,
    )


def delete(store: ResponseStore, tenant: int, response_id: str) -> Json:
    find(store, tenant, response_id)
    store.delete(tenant, response_id)
    return {"id": response_id, "object": "response", "deleted": True}


def whole_history(served: ServedModel, previous_id: str | None, items: Sequence[Item]) -> bytes:
    """The previous response's items and then these, with references followed. They are JSON, joined by commas."""
    pieces = []
    if previous_id:
        previous = find(served.responses, served.tenant, previous_id, "previous_response_id")
        pieces = [previous.history, *previous.output.values()]
    for item in items:
        pieces.append(
            _referred(served, item.id) if isinstance(item, ItemReference) else msgspec.json.encode(item.given)
        )
    size = sum(map(len, pieces))
    if size > limits.MAX_BODY_BYTES and (previous_id or any(isinstance(item, ItemReference) for item in items)):
        raise PromptTooLong.of_bytes("stored and new items", size, limits.MAX_BODY_BYTES, served.inputs.max_length)
    return b",".join(filter(None, pieces))


def keep(served: ServedModel, history: bytes, response: Json) -> bool:
    """Whether there was room for it."""
    output = {item["id"]: msgspec.json.encode(item) for item in response["output"]}
    stored = StoredResponse(msgspec.json.encode(response), history, output)
    return served.responses.put(served.tenant, response["id"], stored)


def _referred(served: ServedModel, item_id: str) -> bytes:
    match = _ITEM_ID.fullmatch(item_id)
    stored = served.responses.get(served.tenant, f"resp_{match[1]}") if match else None
    if stored is None or item_id not in stored.output:
        message = f"The item {show(item_id)} is not found among the stored responses. Send the item itself."
        raise ApiError(404, message, param="input")
    return stored.output[item_id]
