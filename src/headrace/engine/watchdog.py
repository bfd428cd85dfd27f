"""Tells an engine that is stopped or stuck from one that is in a long step."""

import contextlib

import psutil

TICK_SECONDS = 1.0
STALLED_TICKS = 10  # ticks, since they stop while the server itself is suspended
SPINNING_TICKS = 30  # longer, since loading an adapter or compiling a grammar has no heartbeat
_BUSY_SECONDS = 0.02  # of processor time in a tick; merely queueing requests takes less


class Watchdog:
    """A step may take minutes, so it has no deadline. But all that time it computes, or waits for a core or the disk.

    An engine that `waits_for_ranks` sleeps while they compute, and has deadlines of its own for them.
    One that `has_heartbeat` reports while its kernels get on, so it is also stuck if it computes in silence.
    """

    def __init__(self, pid: int, *, waits_for_ranks: bool, has_heartbeat: bool = False) -> None:
        self._process = psutil.Process(pid)
        self._waits_for_ranks = waits_for_ranks
        self._has_heartbeat = has_heartbeat
        self._num_silent_ticks = 0
        self._cpu_seconds = 0.0
        self._num_lifeless_ticks = 0
        self.is_stopped = False  # by a signal or a debugger

    @property
    def is_stalled(self) -> bool:
        return self._num_lifeless_ticks >= STALLED_TICKS or self._num_silent_ticks >= SPINNING_TICKS

    def reset(self) -> None:
        self._num_lifeless_ticks = self._num_silent_ticks = 0

    def tick(self, *, has_work: bool) -> None:
        self._num_silent_ticks = self._num_silent_ticks + 1 if has_work and self._has_heartbeat else 0
        with contextlib.suppress(psutil.Error):  # its death shows on its socket
            status, cpu_seconds = self._process.status(), sum(self._process.cpu_times()[:2])
            is_busy = status in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
            is_busy |= cpu_seconds - self._cpu_seconds >= _BUSY_SECONDS
            self.is_stopped = status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            is_lifeless = self.is_stopped or (has_work and not is_busy and not self._waits_for_ranks)
            self._cpu_seconds = cpu_seconds
            self._num_lifeless_ticks = self._num_lifeless_ticks + 1 if is_lifeless else 0
