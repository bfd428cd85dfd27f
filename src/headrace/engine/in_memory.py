"""Lets a transformers model that is already loaded pass for a checkpoint."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace.core.errors import ModelError
from headrace.core.options import EngineOptions
from headrace.engine.model import Model
from headrace.engine.task import sentence_transformers_task
from headrace.text.tokenizer_files import load_tokenizer
from headrace.weights.files import ModelFiles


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
        if os.path.isdir(origin) or (origin.count("/") == 1 and not origin.startswith((".", "/"))):
            with contextlib.suppress(ModelError):  # the object is the model; its origin only adds to it
                _copy_small_files(ModelFiles(origin), Path(folder), with_tokenizer=tokenizer is None)
        yield Model(EngineOptions.from_keywords({"model": folder, **keywords}), model)


def _copy_small_files(origin: ModelFiles, folder: Path, *, with_tokenizer: bool) -> None:
    """Whatever the pooling settings and the tokenizer are read from."""

    def find(filename: str) -> Path | None:
        if path := origin.find(filename):
            (folder / filename).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / filename)
        return path

    if with_tokenizer:
        load_tokenizer(find)
    sentence_transformers_task(find)
