"""A job as the Responses API shows it."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from headrace.frontend.reply import Block, new_id
from headrace.server.errors import ApiError
from headrace.server.job import Job
from headrace.server.protocols.blocks import BlocksReply
from headrace.server.protocols.common import Json
from headrace.server.protocols.responses_items import pack_thought
from headrace.server.protocols.text_logprobs import TextLogprobs
from headrace.server.protocols.tool_kinds import OfferedTools, custom_input

# By the kind of an item: the type of its text, which names its events, and the prefix of its id.
_TEXT_TYPES = {
    "content": "output_text",
    "reasoning": "reasoning_text",
    "call": "function_call_arguments",
    "custom": "custom_tool_call_input",
}
_ID_PREFIXES = {"content": "msg", "reasoning": "rs", "call": "fc", "custom": "ctc"}


class ResponsesReply(BlocksReply):
    """`settings` are the request's fields that a response repeats. `keep` stores one, and says whether it could."""

    def __init__(
        self,
        job: Job,
        model: str,
        *,
        stream: bool,
        settings: Json,
        tools: OfferedTools,
        logprobs: TextLogprobs | None,
        packs_thoughts: bool,
        keep: Callable[[Json], bool] | None,
    ) -> None:
        super().__init__(job, model, stream=stream)
        job.generations[0].keeps_logprobs = True  # the last event repeats them all
        self._id = new_id("")
        self._sequence_numbers = itertools.count()
        self._settings = settings | {"store": keep is not None}
        self._tools = tools
        self._logprobs = logprobs
        self._num_sent_logprobs: Counter[int] = Counter()  # by block
        self._packs_thoughts = packs_thoughts
        self._keep = keep

    def whole(self) -> Json:
        job, cut = self.job, self.choice.finish_reason == "length"
        response = self._response("incomplete" if cut else "completed") | {
            "output": [self._item(block, done=True) for block in self.choice.blocks],
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": job.num_prompt_tokens,
                "input_tokens_details": {"cached_tokens": job.num_cached_tokens, "cache_write_tokens": 0},
                "output_tokens": job.num_output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.choice.num_reasoning_tokens},
                "total_tokens": job.num_prompt_tokens + job.num_output_tokens,
            },
        }
        return response | {"store": bool(self._keep and self._keep(response))}

    def encode(self, data: Json) -> bytes:
        return super().encode(data | {"sequence_number": next(self._sequence_numbers)})

    def begin(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield {"type": f"response.{kind}", "response": self._response("in_progress")}

    def heartbeat(self) -> Json:
        """A client may take a response in an event for the whole of it, so once there is output this is an empty delta.

        Before that it leaves out the settings that can be long.
        """
        if self.open:
            return self._delta(self.open, "")
        brief: Json = self._response("in_progress") | {"instructions": None, "tools": []}
        return {"type": "response.in_progress", "response": brief}

    def open_block(self, block: Block) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block, done=False)}
        if block.kind != "call":
            yield self._within(block, "content_part.added", part=self._part(block, done=False))

    def extend_block(self, block: Block, text: str) -> Iterator[Json]:
        if self._kind(block) != "custom":  # its input is known only once its arguments are whole
            yield self._delta(block, text)

    def close_block(self, block: Block) -> Iterator[Json]:
        kind, item = self._kind(block), self._item(block, done=True)
        done = f"{_TEXT_TYPES[kind]}.done"
        if kind == "custom":
            yield self._delta(block, item["input"])
            yield self._within(block, done, input=item["input"])
        elif kind == "call":
            yield self._within(block, done, name=item["name"], arguments=block.text)
        else:
            scores = {"logprobs": self._logprobs_of(block)} if kind == "content" else {}
            yield self._within(block, done, text=block.text, **scores)
            yield self._within(block, "content_part.done", part=item["content"][0])
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def end(self) -> Iterator[Json]:
        response = self.whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def error_events(self, error: ApiError) -> Iterator[bytes]:
        failed = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}, "store": False}
        yield self.encode({"type": "error", "code": error.code, "message": str(error), "param": None, **error.openai()})
        yield self.encode({"type": "response.failed", "response": failed})

    def _response(self, status: str) -> Json:
        identity = {"id": f"resp_{self._id}", "object": "response", "created_at": self.job.created, "model": self.model}
        return {**identity, "status": status, "error": None, "incomplete_details": None, "output": [], **self._settings}

    def _kind(self, block: Block) -> str:
        return "custom" if block.kind == "call" and self._tools.callee(block.name).is_custom else block.kind

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[self._kind(block)]}_{self._id}{block.index}"

    def _item(self, block: Block, *, done: bool) -> Json:
        cut = self.choice.is_cut_in(block)
        item: Json = {
            "id": self._item_id(block),
            "status": "in_progress" if not done else "incomplete" if cut else "completed",
        }
        if block.kind == "call":
            return item | self._call(block, done=done, is_cut=cut)
        item["content"] = [self._part(block, done=True)] if done else []
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant"}
        packed = {"encrypted_content": pack_thought(block.text)} if done and self._packs_thoughts else {}
        return item | {"type": "reasoning", "summary": [], **packed}

    def _call(self, block: Block, *, done: bool, is_cut: bool) -> Json:
        name, namespace, is_custom = self._tools.callee(block.name)
        call = {"call_id": block.call_id, "name": name} | ({"namespace": namespace} if namespace else {})
        if is_custom:
            return {
                "type": "custom_tool_call",
                **call,
                "input": custom_input(block.text, is_cut=is_cut) if done else "",
            }
        return {"type": "function_call", **call, "arguments": block.text if done else ""}

    def _part(self, block: Block, *, done: bool) -> Json:
        part: Json = {"type": _TEXT_TYPES[block.kind], "text": block.text if done else ""}
        if block.kind == "content":
            part["annotations"] = []
            if self._logprobs:
                part["logprobs"] = self._logprobs_of(block) if done else []
        return part

    def _logprobs_of(self, block: Block) -> list[Json]:
        return self._logprobs.of(block) if self._logprobs else []

    def _delta(self, block: Block, text: str) -> Json:
        event = self._within(block, f"{_TEXT_TYPES[self._kind(block)]}.delta", delta=text)
        if block.kind == "content":
            event["logprobs"] = self._logprobs_of(block)[self._num_sent_logprobs[block.index] :]
            self._num_sent_logprobs[block.index] += len(event["logprobs"])
        return event

    def _within(self, block: Block, kind: str, **fields: Any) -> Json:
        place: Json = {"type": f"response.{kind}", "item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        return place | fields
