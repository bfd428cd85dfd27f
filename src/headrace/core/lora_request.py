"""How a user names an adapter."""

import os
from dataclasses import dataclass

from headrace.core.checks import Checker
from headrace.core.errors import RequestError


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter, LoRA or prompt tuning, in a folder or on the hub. It is known by its content, not its id."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        check = Checker(RequestError)
        check.text("lora_name", self.lora_name)
        check.integer("lora_int_id", self.lora_int_id, 0)
        path = os.fspath(self.lora_path) if isinstance(self.lora_path, os.PathLike) else self.lora_path
        if not (isinstance(path, str) and path and "\0" not in path):
            check.refuse("lora_path", self.lora_path, "a folder or a hub name")
