"""A chat's model in this process."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

from headrace.api.llm import LLM
from headrace.cli.chat.client import Delta, Message, Size
from headrace.cli.generation import with_defaults
from headrace.core.lora_request import LoRARequest
from headrace.core.sampling_params import SamplingParams


class LocalChat(LLM):
    def __init__(self, model: str, params: SamplingParams, adapter: LoRARequest | None, engine: dict[str, Any]) -> None:
        super().__init__(model, **engine)
        self.name, self._params, self._adapter = model, with_defaults(params, self), adapter
        # These fail now if they would later.
        self.get_tokenizer().apply_chat_template([{"role": "user", "content": "?"}])
        self.stream("?", self._params, lora_request=adapter).close()
        self._prompts = self._inputs.for_lora_request(adapter).prompts

    def measure(self, messages: list[Message]) -> Size:
        return Size(len(self._prompts.read_chat(messages).token_ids), self._prompts.max_length)

    def reply(self, messages: list[Message]) -> Generator[Delta, None, None]:
        num_tokens = 0
        with closing(self.stream_chat(messages, self._params, lora_request=self._adapter)) as outputs:
            for output in outputs:
                num_tokens += len(output.token_ids)
                yield Delta(output.text, cut_after_tokens=num_tokens if output.finish_reason == "length" else None)
