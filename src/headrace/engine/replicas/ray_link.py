"""A replica on a Ray node. An actor there is the parent of the engine's process, and passes its messages on."""

import contextlib
import os
import pickle
import queue
import threading
import time
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from headrace.core import resources
from headrace.core.errors import ModelError
from headrace.core.options import EngineOptions
from headrace.engine.link import ChildLink, Death, LinkError
from headrace.engine.placement import Placement
from headrace.engine.replicas.ray_adapters import AdapterReceiver, AdapterSender
from headrace.engine.replicas.ray_snapshots import SnapshotReceiver, SnapshotSender
from headrace.engine.watchdog import STALLED_TICKS, TICK_SECONDS
from headrace.parallel.worker_pool import STARTING_TICKS

_MAX_MESSAGES = 256  # in one answer


@dataclass(frozen=True, kw_only=True)
class Seat:
    """A replica's place, as far as the front end can know it."""

    index: int
    number: int  # among its node's replicas
    num_seats: int
    memory_bytes: int | None  # for all of them, if that has been measured
    directory: str
    ray_nodes: tuple[str, ...]  # if its ranks span several
    ray_address: str


class ReplicaActor:
    """`send` and `receive` run on different threads. The engine ends when this process does."""

    def start(self, options: EngineOptions, seat: Seat) -> tuple[Placement, int, int]:
        """It also returns the engine's process id, and the host's memory."""
        memory_bytes = seat.memory_bytes or resources.available_memory()
        placement = Placement.on_this_host(
            options,
            seat.index,
            seat=seat.number,
            num_seats=seat.num_seats,
            memory_bytes=memory_bytes,
            directory=seat.directory,
        )
        allotment = replace(placement.allotment, ray_nodes=seat.ray_nodes)
        placement = replace(placement, allotment=allotment, first_device=0)  # Ray shows it only its own devices
        os.environ["RAY_ADDRESS"] = seat.ray_address
        self._link = ChildLink(options, placement)
        self._snapshots, self._adapters = SnapshotReceiver(), AdapterReceiver()
        return placement, self._link.pid, memory_bytes

    def send(self, messages: list[bytes]) -> None:
        for message in messages:
            self._link.send_pickled(message)

    def take_snapshot(self, step: str, *arguments: Any) -> Any:
        return getattr(self._snapshots, step)(*arguments)

    def take_adapter(self, step: str, *arguments: Any) -> Any:
        return getattr(self._adapters, step)(*arguments)

    def receive(self, has_work: bool) -> tuple[list[bytes], Death | None, float]:
        """What has come within a tick, how the engine has ended if it has, and this host's clock."""
        messages: list[bytes] = []
        try:
            while (message := self._link.receive(has_work=has_work)) is not None:
                messages.append(message)
                if len(messages) == _MAX_MESSAGES or not self._link.has_message:
                    break
        except LinkError as error:
            return messages, error.death, time.monotonic()
        return messages, None, time.monotonic()

    def wait(self, seconds: float) -> None:
        self._link.wait(seconds)


class RayLink:
    """A `Link`. Each direction has one call in flight, which keeps the order, and takes all that has piled up."""

    is_stalled = False

    def __init__(self, ray: Any, node: Any, options: EngineOptions, seat: Seat, reserved: dict[str, float]) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self.host: str = node["NodeManagerAddress"]
        self.clock_offset = 0.0
        self._ray = ray
        self._is_killed = False
        self._unsent: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._unread: deque[bytes] = deque()
        self._receiving: Any = None
        self._death: Death | None = None
        self._num_silent_ticks = 0
        strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        actor_class = ray.remote(ReplicaActor).options(**reserved, max_concurrency=4, scheduling_strategy=strategy)
        self._actor = actor = actor_class.remote()
        self._snapshots = SnapshotSender(lambda *given: ray.get(actor.take_snapshot.remote(*given)), self.host)
        self._adapters = AdapterSender(lambda *given: ray.get(actor.take_adapter.remote(*given)), self.host)
        self.placement: Placement | None
        self.placement, self.pid, self.host_memory_bytes = self._start(options, seat)
        threading.Thread(target=self._send_all, daemon=True).start()

    def send(self, message: object) -> None:
        self._unsent.put(message)

    def receive(self, *, has_work: bool) -> bytes | None:
        if not (self._unread or self._death):
            self._listen(has_work and not (self._snapshots.is_sending or self._adapters.is_sending))
        if self._unread:
            return self._unread.popleft()
        if self._death:
            raise LinkError(self._death)
        return None

    def wait(self, seconds: float) -> None:
        if self._ray.is_initialized():
            self._ray.wait([self._actor.wait.remote(seconds)], timeout=seconds)

    def kill(self) -> None:
        was_killed, self._is_killed = self._is_killed, True
        self._unsent.put(None)
        if self._ray.is_initialized() and not was_killed:
            with contextlib.suppress(self._ray.exceptions.RayError):
                self._ray.kill(self._actor)

    close = kill

    def _start(self, options: EngineOptions, seat: Seat) -> tuple[Placement, int, int]:
        name, errors = f"Replica {seat.index}, on {self.host},", self._ray.exceptions
        try:
            return self._ray.get(self._actor.start.remote(options, seat), timeout=STARTING_TICKS * TICK_SECONDS)  # type: ignore[no-any-return]
        except errors.GetTimeoutError:
            fault = "has not been placed, perhaps because other work holds that node's CPUs or GPUs"
        except errors.RayError as error:
            reason = str(error).strip().rpartition("\n")[2]
            fault = f"cannot start ({reason}). Every host needs the same headrace[cluster]"
        self.kill()
        raise ModelError(f"{name} {fault}.")

    def _listen(self, has_work: bool) -> None:
        ray, lost = self._ray, f"Its node, {self.host},"
        if self._is_killed or not ray.is_initialized():  # and any call would start a cluster
            self._death = Death("Ray has been shut down in this process.")
            return
        self._receiving = self._receiving or self._actor.receive.remote(has_work)
        try:
            messages, self._death, their_time = ray.get(self._receiving, timeout=TICK_SECONDS)
        except ray.exceptions.GetTimeoutError:
            self._num_silent_ticks += 1
            if self._num_silent_ticks >= STALLED_TICKS:
                self._death = Death(f"{lost} has been silent for {STALLED_TICKS * TICK_SECONDS:g} seconds.")
        except ray.exceptions.RayError as error:
            is_crash = isinstance(error, ray.exceptions.OutOfMemoryError)
            self._death = Death(f"{lost} or its actor there has been lost ({type(error).__name__}).", is_crash)
        else:
            self._receiving, self._num_silent_ticks = None, 0
            self._unread += messages
            offset = time.monotonic() - their_time  # which is too large by the answer's journey
            self.clock_offset = min(offset, self.clock_offset or offset)

    def _send_all(self) -> None:
        try:
            while self._ray.is_initialized():
                messages = [self._unsent.get()]
                while not self._unsent.empty():
                    messages.append(self._unsent.get())
                if self._is_killed:
                    return
                messages = [self._adapters.localised(self._snapshots.localised(one)) for one in messages]
                self._ray.get(self._actor.send.remote(list(map(pickle.dumps, messages))))
        except ModelError as error:
            self._death = self._death or Death(str(error))
        except (self._ray.exceptions.RayError, OSError) as error:
            self._death = self._death or Death(f"A message has not reached {self.host} ({type(error).__name__}).")
