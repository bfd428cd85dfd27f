"""A chat's model on a server that speaks OpenAI's API."""

from collections.abc import Generator

from headrace.cli.chat.client import Delta, Message, Size
from headrace.cli.openai_server import OpenAiServer, Refusal
from headrace.core.errors import HeadraceError
from headrace.core.sampling_params import SamplingParams


class RemoteChat:
    def __init__(self, url: str, model: str | None, api_key: str | None, params: SamplingParams) -> None:
        self._server = OpenAiServer(url, api_key)
        self.name = model or self._server.usual_model()
        usual = vars(SamplingParams(max_tokens=None))  # the server has the model's own defaults
        self._sampling = {name: value for name, value in vars(params).items() if value != usual[name]}
        self._can_measure = True
        self.measure([{"role": "user", "content": "?"}])  # which fails now if the first message would

    def measure(self, messages: list[Message]) -> Size | None:
        if not self._can_measure:
            return None
        try:
            with self._server.answer("/tokenize", {"model": self.name, "messages": messages}) as answer:
                is_vllms = "max_model_len" in answer  # llama.cpp has another route of this name
                return Size(int(answer["count"]), int(answer["max_model_len"])) if is_vllms else None
        except Refusal as refusal:
            if refusal.status not in (404, 405, 501) or refusal.code == "model_not_found":
                raise
            self._can_measure = False
            return None

    def reply(self, messages: list[Message]) -> Generator[Delta, None, None]:
        body = {"model": self.name, "messages": messages, **self._sampling}
        reason, num_tokens = None, 0
        with self._server.stream("/v1/chat/completions", body) as chunks:
            for chunk in chunks:
                num_tokens = (chunk.get("usage") or {}).get("completion_tokens", num_tokens + 1)
                for choice in chunk.get("choices") or ():
                    delta, reason = choice.get("delta") or {}, choice.get("finish_reason") or reason
                    reasoning = delta.get("reasoning") or delta.get("reasoning_content")
                    yield Delta(str(delta.get("content") or ""), str(reasoning or ""))
        if reason is None:
            raise HeadraceError(
                f"{self._server.url} hung up before the reply had ended. Check that it is still running.",
                code="server_unreachable",
            )
        yield Delta(cut_after_tokens=num_tokens if reason == "length" else None)
