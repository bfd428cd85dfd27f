"""Checks the embeddings and three-axis positions that a prompt may carry, as from a vision or audio encoder."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.errors import RequestError
from headrace.core.options import MAX_TOKENS
from headrace.loading.model_facts import ModelFacts


def read_embeddings(given: Any, model: ModelFacts) -> NDArray[np.float32]:
    if refusal := model.family.prompt_embeds_refusal:
        raise RequestError(f"{refusal}, so prompt_embeds are not enough. Send text.")
    values, width = _array("prompt_embeds", given), model.shape.hidden.size
    values = values[0] if values.ndim == 3 and len(values) == 1 else values
    with np.errstate(over="ignore"):
        embeddings = values.astype(np.float32)
    if embeddings.ndim != 2 or embeddings.shape[1] != width or not np.isfinite(embeddings).all():
        raise RequestError(
            f"prompt_embeds must be finite numbers of shape [tokens, {width}], but has shape {list(values.shape)}."
        )
    return embeddings


def read_coordinates(given: Any, num_tokens: int, model: ModelFacts) -> tuple[int, ...]:
    """From transformers' [3, tokens] or [3, 1, tokens] to three for each token."""
    if not model.rotary.rotation.axes:
        raise RequestError("This model has one position for each token, not three. Leave position_ids out.")
    values = _array("position_ids", given)
    if values.shape not in ((3, num_tokens), (3, 1, num_tokens)) or not np.isin(values.dtype.kind, ["i", "u"]):
        raise RequestError(
            f"position_ids must be integers of shape [3, {num_tokens}], but is {values.dtype} {list(values.shape)}."
        )
    if values.size and not 0 <= values.min() <= values.max() <= MAX_TOKENS:
        raise RequestError(
            f"position_ids must be from 0 to {MAX_TOKENS}, but go from {values.min()} to {values.max()}."
        )
    return tuple(values.reshape(3, -1).T.ravel().tolist())


def _array(name: str, given: Any) -> NDArray[Any]:
    if hasattr(given, "detach"):  # a torch tensor, perhaps of bfloat16 or on a device
        given = given.detach().cpu()
        given = (given.float() if given.is_floating_point() else given).numpy()
    try:
        values = np.asarray(given)
    except ValueError:
        values = np.asarray(None)
    if values.dtype.kind not in "fiu" and values.dtype.name != "bfloat16":
        raise RequestError(f"{name} must be an array of numbers, but is a {type(given).__name__}.")
    return values
