"""Downloads all that a model needs to run without the network, and nothing else of its repository."""

import contextlib
import os

from headrace.core import resources
from headrace.core.errors import ModelError, RequestError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.loading import hub_cache
from headrace.loading.download_fit import memory_to_fit
from headrace.loading.local_models import LocalModel, describe_cached, find_local
from headrace.loading.model import Model
from headrace.loading.readers import GgufFiles, OllamaFiles
from headrace.loading.towers import ModelTower
from headrace.weights.download import Progress, Watcher, watching

__all__ = ["Progress", "pull"]


def pull(options: EngineOptions, on_progress: Watcher | None = None) -> LocalModel:
    """An error from `on_progress` ends it, and the next pull resumes. A model of Ollama's is already there."""
    token = memory_to_fit.set(resources.total_memory)
    try:
        with watching(on_progress or (lambda progress: None)):
            model = Model(options)
            _read_the_rest(model)
    finally:
        memory_to_fit.reset(token)
    origin = model.origin
    if isinstance(origin, OllamaFiles):
        pulled = find_local(origin.manifest.full_name, options.download_dir)
    else:
        path = origin.contents.files[0].path if isinstance(origin, GgufFiles) else origin.weight_files[0].path
        cached = (one for repository in hub_cache.scan(options.download_dir)[1] for one in repository.models())
        wanted = path.parent.resolve() / path.name
        pulled = next((describe_cached(one) for one in cached if any(f.file_path == wanted for f in one.files)), None)
    if pulled is None:
        raise ModelError(f"{options.model} has been downloaded, but the cache's index is damaged. See `hf cache ls`.")
    return pulled


def _read_the_rest(model: Model) -> None:
    """The weights come late, so that a model which has them is whole."""
    origin, name = model.origin, model.options.model
    files = origin.located.files if isinstance(origin, GgufFiles) else origin.files
    if not files.is_on_hub and not isinstance(origin, OllamaFiles):
        raise ModelError(f"{name} is at {os.path.abspath(files.name)} already. Name a hub model as owner/name.")
    origin.generation_config(model.tokenizer)
    try:
        with contextlib.suppress(RequestError):  # it takes only text
            ModelTower(model)
    except ModelError as error:
        if error.code == "download_failed":
            raise
        logger.warning("%s will take only text. %s", name, error)
    model.open_checkpoint()
    if isinstance(origin, GgufFiles) and model.family.draft_head:
        origin.mtp_contents()
    if files.is_offline:
        logger.warning("The hub is out of reach, so the cache's copy of %s may be old or incomplete.", name)
