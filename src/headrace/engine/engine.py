"""The step loop. It speaks token ids."""

from typing import Any

from headrace.backends.protocol import Backend
from headrace.core.batch import BLOCK_TOKENS
from headrace.core.request import Update
from headrace.scheduler.scheduler import Scheduler


class Engine:
    """For one thread at a time. Requests are added to and removed from `scheduler` between steps."""

    def __init__(self, backend: Backend, scheduler: Scheduler, facts: dict[str, Any], *, pools: bool) -> None:
        self._pools = pools
        self.backend = backend
        self.scheduler = scheduler
        self._facts = facts
        self._num_steps = 0

    def step(self) -> list[Update]:
        try:
            batch = self.scheduler.schedule()
            if self._pools:
                updates = self.scheduler.update(self.backend.outputs(batch.chunks, [one.row for one in batch.readouts]))
            else:
                updates = self.scheduler.update(self.backend.step(batch))
        except BaseException:
            self.scheduler.restart()
            raise
        self._num_steps += 1
        return updates

    def stats(self) -> dict[str, Any]:
        scheduler, speculator = self.scheduler, self.scheduler.speculator
        return {
            **self._facts,
            "num_steps": self._num_steps,
            "num_running": len(scheduler.running),
            "num_waiting": len(scheduler.waiting),
            "kv_cache_tokens_in_use": scheduler.pool.num_used * BLOCK_TOKENS,
            "num_prompt_tokens": scheduler.num_prompt_tokens,
            "num_cached_tokens": scheduler.num_cached_tokens,
            "num_generated_tokens": scheduler.num_generated_tokens,
            "num_preemptions": scheduler.num_preemptions,
            "num_drafts": speculator.num_drafts if speculator else 0,
            "num_draft_tokens": speculator.num_draft_tokens if speculator else 0,
            "num_accepted_draft_tokens": speculator.num_accepted_tokens if speculator else 0,
        }
