"""Lets a transformers model that is already loaded pass for a checkpoint."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace.core.options import EngineOptions
from headrace.engine.model import Model


@contextlib.contextmanager
def describe(model: Any, keywords: dict[str, Any]) -> Iterator[Model]:
    """From a name, a path or an object. Objects write their small files to a folder that lasts for the `with` block."""
    is_object = hasattr(model, "state_dict") and hasattr(model, "config")
    tokenizer = keywords.get("tokenizer")
    if not is_object and not hasattr(tokenizer, "save_pretrained"):
        yield Model(EngineOptions.from_keywords({"model": model, **keywords}))
        return
    with tempfile.TemporaryDirectory(prefix=f"{type(model).__name__}-") as folder:
        if hasattr(tokenizer, "save_pretrained"):
            tokenizer.save_pretrained(folder)  # type: ignore[union-attr]
            keywords = keywords | {"tokenizer": folder}
        if not is_object:
            yield Model(EngineOptions.from_keywords({"model": model, **keywords}))
            return
        config = json.loads(model.config.to_json_string(use_diff=False)) | {"architectures": [type(model).__name__]}
        (Path(folder) / "config.json").write_text(json.dumps(config))
        if generation := getattr(model, "generation_config", None):
            (Path(folder) / "generation_config.json").write_text(generation.to_json_string())
        origin = getattr(model, "name_or_path", "")
        if tokenizer is None and origin and (not os.path.isabs(origin) or os.path.isfile(f"{origin}/tokenizer.json")):
            keywords = keywords | {"tokenizer": origin}
        yield Model(EngineOptions.from_keywords({"model": folder, **keywords}), model)
