"""What a model can do, and what each route needs. The words are Ollama's, where it has one."""

from headrace.core.errors import HeadraceError
from headrace.loading.model import Model
from headrace.loading.model_facts import ModelFacts
from headrace.models.heads import Head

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
