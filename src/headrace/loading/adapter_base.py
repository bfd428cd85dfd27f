"""Whether an adapter names the loaded model as its base. Two models of one shape differ only in their names."""

import os
import re
from pathlib import Path

from headrace.core.checks import show
from headrace.core.log import logger
from headrace.loading.model_facts import ModelFacts
from headrace.weights.hub import repository_of

# What the publisher of a quantised or converted copy adds to the original's name.
_COPY = re.compile(
    r"(?:[-_.:](?:gguf|awq|gptq|autoround|unsloth|bnb|hf|dynamic|ud|int\d|\dbit|w\da\d+|(?:b?f|(?:nv|mx)?fp|i?q)\d\w*))+$"
)
_MAX_NAME_CHARACTERS = 96  # as on the hub


def report_other_base(adapter: str, named: object, model: ModelFacts) -> None:
    if not (named and isinstance(named, str) and named.isprintable()):
        return
    ours = [model.options.model, os.path.realpath(model.options.model), model.fields.values.get("_name_or_path")]
    if _original(named) not in (_original(one) for one in ours if one and isinstance(one, str) and one.isprintable()):
        logger.warning(
            "The adapter %s was trained on %s, but the model is %s. If those are different models, its replies will "
            "be wrong: load it with its own base.",
            *(show(adapter), show(named), show(model.options.model)),
        )


def _original(name: str) -> str:
    """Without its owner or its place, since one model has many copies."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    last = Path(repository_of(path) or path).name.lower()
    return _COPY.sub("", last[-_MAX_NAME_CHARACTERS:])
