"""Loads an engine again, with new weights or after a sleep. It takes a first load's path, and so gives its bits."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from headrace.backends.protocol import Backend
from headrace.core.errors import HeadraceError, ModelError
from headrace.engine.encoding import MediaEncoder
from headrace.engine.site import Site
from headrace.loading.model import Model
from headrace.scheduler.scheduler import Scheduler

if TYPE_CHECKING:
    from headrace.weights.snapshot import Snapshot


class Loaded(NamedTuple):
    """All that depends on the weights."""

    backend: Backend
    scheduler: Scheduler
    encoder: MediaEncoder
    facts: dict[str, Any]


class Plan(Protocol):
    """Weights that have been matched with the program and fitted into memory, but not yet packed."""

    def fingerprint(self, isa: str) -> str: ...

    def load(self) -> Loaded: ...


class Reloader:
    """`snapshot` is None while the weights are the model's own."""

    def __init__(self, model: Model, site: Site, plan: Callable[[Model], Plan]) -> None:
        self._model, self.site, self._plan = model.with_weights(None), site, plan
        self.snapshot = model.snapshot
        self._checked: tuple[Snapshot, Plan] | None = None

    def has(self, snapshot: "Snapshot | None") -> bool:
        return snapshot.is_same(self.snapshot) if snapshot else self.snapshot is None

    def check(self, snapshot: "Snapshot") -> Plan:
        """It raises unless those weights can be loaded. The latest plan is kept for their load."""
        if not (self._checked and snapshot.is_same(self._checked[0])):
            model = self._model.with_weights(snapshot)
            plan = self._plan(model)
            self._check_tower(model)
            self._checked = snapshot, plan
        return self._checked[1]

    def check_reloadable(self) -> None:
        """It raises if the chosen weights, once they are freed, cannot be had again."""
        model = self._model
        if self.snapshot or model.options.load_format == "dummy":
            return
        try:
            if not model.has_weight_files:
                raise ModelError("They came from a model in memory, of which no copy is kept.")
            model.check_unchanged()
        except ModelError as error:
            raise ModelError(f"The weights cannot be read again, so call update_weights first. {error}") from None

    def load(self) -> Loaded:
        self.check_reloadable()
        try:
            plan = self.check(self.snapshot) if self.snapshot else self._plan(self._model)
            return plan.load()
        except BaseException:
            self.site.close()  # some ranks may have loaded, and others not
            raise
        finally:
            self._checked = None

    def _check_tower(self, model: Model) -> None:
        """A tower loads at the first request with media, which would be too late to refuse the update."""
        from headrace.loading.towers import ModelTower

        try:
            ModelTower(self._model)
        except HeadraceError:  # this engine takes no media
            return
        try:
            ModelTower(model).prepare()
        except ModelError as error:
            raise ModelError(f"{error} To do without the tower, load the model with language_model_only.") from None
