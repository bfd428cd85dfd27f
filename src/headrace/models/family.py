"""The record in which a family tells the rest of Headrace all that it needs to know."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from headrace.models.blocks import Trunk
from headrace.models.config import Fields
from headrace.models.draft_head import DraftHead
from headrace.program.builder import Builder
from headrace.program.ops import CacheNumber
from headrace.text.vocabulary_files import BareVocabulary
from headrace.weights.gguf.architecture import Architecture
from headrace.weights.naming import USUAL_NAMING, Naming
from headrace.weights.tensorrt import Variant


class Network(Protocol):
    def build(self, g: Builder) -> Trunk: ...


@dataclass(frozen=True, kw_only=True)
class PlainChat:
    """How to chat with a checkpoint that has no chat template."""

    template: str
    end_tokens: tuple[str, ...]  # they end a reply, since such a checkpoint's own end token does not
    ends_any_template: bool = False  # whether a checkpoint that does have a template needs them too


@dataclass(frozen=True, kw_only=True)
class Reranker:
    """A language model that scores a document by answering a question about it with one of two tokens."""

    name_part: str  # in lower case. Only a model's name tells that it is one: its config is a language model's.
    label_tokens: tuple[str, str]  # no, then yes
    prompt: str  # with {instruction}, {query} and {document}
    instruction: str  # the default
    opening: str  # a query that begins with this is already wrapped in a prompt


@dataclass(frozen=True, kw_only=True)
class Family:
    model_types: tuple[str, ...]
    network: Callable[[Fields], Network]
    # Multimodal model types whose text_config says which family it is, and means this one if it does not.
    wrappers: tuple[str, ...] = ()
    cache_type: CacheNumber = "float16"  # the narrowest type of keys and values that keeps the results right
    is_encoder: bool = False  # it attends both ways and cannot generate, and a classifier reads its first token
    only_transcribes: bool = False  # each of its sequences attends to an encoded sound, so it has no use for text alone
    ties_embeddings: bool = False  # to the head, if the config does not say

    other_tensor_names: Mapping[str, str] = field(default_factory=dict)  # under which a weight may be saved instead
    naming: Naming = USUAL_NAMING
    gguf: tuple[Architecture, ...] = ()
    tensorrt: Variant | None = None
    vocabulary: BareVocabulary | None = None
    draft_head: DraftHead | None = None

    plain_chat: PlainChat | None = None
    reranker: Reranker | None = None
    step_marker: str = "<extra_0>"  # the token after which a process reward model judges a step
    prompt_embeds_refusal: str = ""  # why embeddings cannot stand in for a prompt, if they cannot
