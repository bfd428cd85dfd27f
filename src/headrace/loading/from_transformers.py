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
from headrace.loading.model import Model
from headrace.loading.sentence_files import read_sentence_files
from headrace.models.registry import BARE_VOCABULARIES
from headrace.text.tokenizer_files import load_tokenizer
from headrace.weights.files import ModelFiles


@contextlib.contextmanager
def describe(model: Any, keywords: dict[str, Any]) -> Iterator[Model]:
    """From a name, a path or an object. Objects write their small files to a folder that lasts for the `with` block."""
    module = model if hasattr(model, "state_dict") and hasattr(model, "config") else None
    tokenizer: Any = keywords.get("tokenizer")
    with contextlib.ExitStack() as folders:

        def new_folder() -> str:
            return folders.enter_context(tempfile.TemporaryDirectory(prefix=f"{type(model).__name__}-"))

        keywords = {"model": model, **keywords}
        if hasattr(tokenizer, "save_pretrained"):
            keywords["tokenizer"] = new_folder()
            tokenizer.save_pretrained(keywords["tokenizer"])
        if module is not None:
            keywords["model"] = new_folder()
            _write_small_files(module, Path(keywords["model"]), with_tokenizer=tokenizer is None)
        yield Model(EngineOptions.from_keywords(keywords), module)


def _write_small_files(module: Any, folder: Path, *, with_tokenizer: bool) -> None:
    config = json.loads(module.config.to_json_string(use_diff=False)) | {"architectures": [type(module).__name__]}
    (folder / "config.json").write_text(json.dumps(config))
    if generation := getattr(module, "generation_config", None):
        (folder / "generation_config.json").write_text(generation.to_json_string())
    origin = getattr(module, "name_or_path", "")
    if os.path.isdir(origin) or (origin.count("/") == 1 and not origin.startswith((".", "/"))):
        with contextlib.suppress(ModelError):  # the object is the model; its origin only adds to it
            copy_small_files(ModelFiles(origin), folder, with_tokenizer=with_tokenizer)


def copy_small_files(origin: ModelFiles, folder: Path, *, with_tokenizer: bool) -> None:
    """Whatever the pooling settings and the tokenizer are read from."""

    def find(filename: str) -> Path | None:
        if path := origin.find(filename):
            (folder / filename).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / filename)
        return path

    if with_tokenizer:
        load_tokenizer(find, BARE_VOCABULARIES)
    read_sentence_files(find)
