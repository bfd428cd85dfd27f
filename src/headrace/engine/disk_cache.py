"""Opens the folder of the prefix cache on disk, and names what decides the bytes that a model stores there."""

import errno
import os
from pathlib import Path

from headrace.core.checks import show
from headrace.core.errors import OptionError
from headrace.core.log import logger
from headrace.core.weight import WeightSource
from headrace.loading.model import Model
from headrace.loading.prepare import computation_fields
from headrace.program.program import Program
from headrace.scheduler.cache.disk.folder import PrefixFolder, make_private_folder
from headrace.weights.identity import digest_of_fields

_FORMAT_REVISION = 1  # raise it with any change to an entry's bytes or to the prefix hashes
_SUBFOLDER = "headrace-prefixes"  # which is ours alone, whatever else the user's folder holds and whoever may read it


def make_folder(given: str, model: Model) -> Path | None:
    """Before the weights are loaded, so that a wrong path is known at once. None if the model has no prefix cache."""
    if not model.program.is_causal:
        logger.warning("prefix_cache_dir has no effect, since %s reads every prompt whole.", model.options.model)
        return None
    path = Path(os.path.expanduser(given)).absolute() / _SUBFOLDER
    try:
        make_private_folder(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # which the first write reports, and the engine outlives
            reason = "a file is in the way" if error.errno == errno.EEXIST else error.strerror
            raise OptionError(
                f"prefix_cache_dir={show(given)} cannot be used ({reason}). Name a folder that you can write to."
            ) from None
    return path


def open_folder(path: Path, model: Model, program: Program, source: WeightSource, isa: str) -> PrefixFolder:
    """The CPU back end's bits are the same on every instruction set, but its native module decides their layout."""
    options = model.options
    if options.backend == "cpu":
        from headrace.backends.cpu.packing import build_id

        layout = build_id()
    else:
        layout = isa
    fields = computation_fields(model, program, source, options.backend) | {
        "format": _FORMAT_REVISION,
        "layout": layout,
        "lora_dtype": options.lora_dtype,
    }
    return PrefixFolder(path, options.prefix_cache_dir_bytes, digest_of_fields(fields))
