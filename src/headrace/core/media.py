"""An image, a few frames or a stretch of sound, as a request carries it to the engine."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from numpy.typing import NDArray

MODALITIES = ("image", "video", "audio")


class GivenMedium(NamedTuple):
    """As a request has it, before it is fetched or decoded."""

    name: str  # for messages
    modality: str
    source: Any
    detail: str | None = None  # low or high


@dataclass(frozen=True, kw_only=True, eq=False)
class MediaItem:
    """What a tower encodes by itself. The rows that come of it stand for one run of a prompt's tokens."""

    modality: str  # image, video or audio
    data: "NDArray[Any]"  # resized pixels or resampled samples, from which on the same bits are promised
    num_rows: int
    is_span: bool = False  # whether those tokens attend to each other both ways in the language model
    stand_in: int | None = None  # the id under which the language model sees them, if not the prompt's
    # The front end sets these two.
    start: int = 0
    digest: bytes = b""  # of the tower, the data and all else above but `start`

    @property
    def end(self) -> int:
        return self.start + self.num_rows
