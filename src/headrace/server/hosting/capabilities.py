"""What a model can do, and what each route needs. The words are Ollama's, where it has one."""

from dataclasses import replace

from headrace.core.errors import HeadraceError
from headrace.core.options import EngineOptions
from headrace.loading.model import Model
from headrace.loading.model_facts import ModelFacts
from headrace.loading.readers import GgufFiles
from headrace.models.heads import Head
from headrace.weights.files import ModelFiles
from headrace.weights.hub import only_cached

_OF_HEADS: dict[Head, tuple[str, ...]] = {
    "generate": ("completion",),
    "embed": ("embedding",),
    "classify": ("classify",),
    "classify_pooled": ("classify",),
    "token_classify": ("classify_tokens",),
    "yes_no": ("rerank", "classify"),
    "reward": ("reward", "classify"),
    "step_reward": ("reward", "classify"),
}
_OF_MODALITIES = {"image": "vision", "video": "video", "audio": "audio"}
# By the end of a route's path, and in the order of preference. Any other route needs a model that generates.
_OF_ROUTES = {
    ("/embeddings", "/embed"): ("embedding",),
    ("/rerank", "/score"): ("rerank", "embedding"),
    ("/classify",): ("classify", "completion"),
    ("/pooling",): ("embedding", "classify", "classify_tokens"),
    ("/transcriptions", "/translations"): ("transcription",),
    ("/tokenize", "/detokenize", "/tokenizer_info"): ("completion", "embedding", "classify", "classify_tokens"),
}


def needed_by(path: str) -> tuple[str, ...]:
    """For a request that names no model."""
    return next((needs for endings, needs in _OF_ROUTES.items() if path.endswith(endings)), ("completion",))


def text_capabilities(facts: ModelFacts) -> tuple[str, ...]:
    if facts.family.only_transcribes:
        return ()
    gives_one_score = facts.task.head.startswith("classify") and facts.task.pooled_width(facts.output_width) == 1
    return ("rerank",) * gives_one_score + _OF_HEADS[facts.task.head]


def media_capabilities(model: Model) -> tuple[str, ...]:
    from headrace.loading.towers import ModelTower
    from headrace.models.towers.speech import SpeechTower

    try:
        tower = ModelTower(model).tower
    except HeadraceError:  # a request with media is told why
        return ()
    taken = [word for modality, word in _OF_MODALITIES.items() if modality in tower.placeholders]
    return (*taken, "transcription") if isinstance(tower, SpeechTower) else tuple(taken)


def media_capabilities_without_download(options: EngineOptions) -> tuple[str, ...]:
    """Of a loaded model, whose tower is fetched only at the first request with media.

    The hub is asked only about a model that may have a tower which is not here yet, and never for weights.
    """
    from headrace.loading.mmproj import projectors_for
    from headrace.loading.towers import tower_families
    from headrace.weights.gguf import mmproj_files

    with only_cached():
        model = Model(options)
    origin, families = model.origin, tower_families()
    if (found := media_capabilities(model)) or options.language_model_only:
        return found
    if not isinstance(origin, GgufFiles):  # the processor's settings may be missing
        return media_capabilities(Model(options)) if model.outer_type in families else ()
    if not (origin.located.files.is_on_hub and projectors_for(model, families.values())):
        return ()
    access = {"revision": options.revision, "download_dir": options.download_dir, "token": options.hf_token}
    listed = replace(origin.located, files=ModelFiles(origin.located.files.name, **access))
    mmproj = mmproj_files.find(listed, origin.contents.metadata, options.mmproj)
    return ("vision",) if mmproj and mmproj.files.is_missing(mmproj.filename) else ()
