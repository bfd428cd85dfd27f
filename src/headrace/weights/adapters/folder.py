"""An adapter's two files."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from headrace.core.errors import ModelError
from headrace.weights import pytorch, safetensors
from headrace.weights.adapters.config import AdapterConfig
from headrace.weights.adapters.modules import Contents, ModuleReader, Targets
from headrace.weights.files import ModelFiles
from headrace.weights.identity import digest_of_fields
from headrace.weights.stored import StoredFile
from headrace.weights.weight_files import folders_with, offer

CONFIG_NAME = "adapter_config.json"
WEIGHT_NAMES = ("adapter_model.safetensors", "adapter_model.bin")


def open_folder(name: str, download_dir: str | None = None, token: str | None = None) -> ModelFiles:
    """From a folder or a hub name."""
    if Path(name).is_file():
        raise ModelError(f"{name} is a file. Name the folder that holds {CONFIG_NAME}.")
    return ModelFiles(name, download_dir=download_dir, token=token)


@dataclass(frozen=True)
class AdapterFiles:
    config: StoredFile
    weights: StoredFile

    @classmethod
    def find(cls, name: str) -> "AdapterFiles":
        return cls.of(open_folder(name))

    @classmethod
    def of(cls, files: ModelFiles) -> "AdapterFiles":
        if not files.find(CONFIG_NAME) and (folders := folders_with(files.names(), CONFIG_NAME)):
            raise ModelError(f"{files.name} has no {CONFIG_NAME}. {offer(files, folders)}")
        config = files.require(CONFIG_NAME)
        weights = next(filter(None, map(files.find, WEIGHT_NAMES)), None) or files.require(WEIGHT_NAMES[0])
        return cls(files.stored(config), files.stored(weights))

    def version(self) -> str:
        """Changes when either is written to."""
        return digest_of_fields([[str(file.real_path), *file.version] for file in (self.config, self.weights)])

    def digest(self) -> str:
        """A collision would give one adapter's users another's cached prefixes. Old journals' keys depend on it."""
        digest = hashlib.sha256(b"%d " % self.config.version.num_bytes)
        for file in (self.config, self.weights):
            with file.open() as opened:
                while piece := opened.read(1 << 20):
                    digest.update(piece)
        return digest.hexdigest()

    def read(self, targets: Targets) -> Contents:
        config = AdapterConfig(self.config.path)
        read_file = safetensors.read_file if self.weights.path.suffix == ".safetensors" else pytorch.read_file
        contents = ModuleReader(config, read_file(self.weights), targets).read()
        self.config.check_unchanged()
        return contents
