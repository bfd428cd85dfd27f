"""vLLM's /v1/load_lora_adapter and /v1/unload_lora_adapter."""

import os
from pathlib import Path
from typing import Annotated

import pydantic

from headrace.core.checks import show
from headrace.core.errors import RequestError
from headrace.core.schema import Sized
from headrace.loading.adapter_chat import CHAT_FILES, VOCABULARY_FILE
from headrace.server import limits
from headrace.server.protocols.common import Body, Json, Lending
from headrace.server.served_model import ServedModel
from headrace.weights.adapters.folder import CONFIG_NAME, WEIGHT_NAMES

_PARTS = ("", CONFIG_NAME, *WEIGHT_NAMES, *CHAT_FILES, VOCABULARY_FILE)


class UnloadBody(Body):
    lora_name: str

    @classmethod
    def lending(cls, data: Json) -> Lending:
        """Of several models, the one that has this adapter."""
        return Lending(name) if isinstance(name := data.get("lora_name"), str) else super().lending(data)


class LoadBody(Body):
    lora_name: Annotated[str, Sized("character", limits.MAX_NAME_CHARACTERS, may_be_empty=False)]
    lora_path: str = pydantic.Field(max_length=limits.MAX_PATH_CHARACTERS)
    load_inplace: bool = False


def load(served: ServedModel, body: LoadBody) -> Json:
    root, given = Path(os.path.realpath(served.adapters.root)), body.lora_path
    folder = root / given
    # Links count as what they lead to. The message is the same whether or not something is there.
    if not (os.path.isdir(folder) and all(_is_inside(folder / name, root) for name in _PARTS)):
        raise RequestError(f"lora_path {show(given)} is not a folder inside the server's --lora-root. Put it there.")
    served.adapters.load(body.lora_name, os.path.realpath(folder), replace=body.load_inplace)
    return {"lora_name": body.lora_name, "loaded": True}


def unload(served: ServedModel, body: UnloadBody) -> Json:
    served.adapters.unload(body.lora_name)
    return {"lora_name": body.lora_name, "loaded": False}


def _is_inside(path: Path, root: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(root)
