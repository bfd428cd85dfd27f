"""The routes that take a body. A row here is all that the server, batch files and /openapi.json need of one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from headrace.server.protocols import adapters, chat, completions, infill, labels, messages, pooling, responses, tokens
from headrace.server.protocols.common import Body, Json, Lending, Reply, ScheduledBody
from headrace.server.protocols.ollama import chat as ollama_chat
from headrace.server.protocols.ollama import embed, generate
from headrace.server.served_model import ServedModel


@dataclass(frozen=True)
class Route:
    """`handler` gets the checked body. It returns the answer, or with `uses_engine` a reply whose job is yet to run."""

    body_type: type[Body]
    handler: Callable[[ServedModel, Any], Reply | Json]
    uses_engine: bool = True
    may_answer_with_list: bool = False

    def lending(self, data: Json) -> Lending:
        return self.body_type.lending(data)

    def unloaded(self, data: Json) -> Json:
        return self.body_type.unloaded(data)

    def prepare(self, served: ServedModel, data: Json) -> Reply | Json:
        """The answer, or the reply whose job must run first. It tokenises, so keep it off the event loop."""
        body = self.body_type.read(data)
        if isinstance(body, ScheduledBody):
            served = served.with_priority(body.priority)
        return self.handler(served.for_model(body.model), body)


ROUTES = {
    "/v1/chat/completions": Route(chat.ChatBody, chat.prepare),
    "/v1/completions": Route(completions.CompletionBody, completions.prepare),
    "/infill": Route(infill.InfillBody, infill.prepare, may_answer_with_list=True),
    "/v1/responses": Route(responses.ResponsesBody, responses.prepare),
    "/v1/responses/input_tokens": Route(responses.ResponsesBody, responses.count_tokens, uses_engine=False),
    "/v1/messages": Route(messages.MessagesBody, messages.prepare),
    "/v1/messages/count_tokens": Route(messages.CountBody, messages.count_tokens, uses_engine=False),
    "/tokenize": Route(tokens.TokenizeBody, tokens.tokenize, uses_engine=False),
    "/detokenize": Route(tokens.DetokenizeBody, tokens.detokenize, uses_engine=False),
    "/v1/embeddings": Route(pooling.InputBody, pooling.embed),
    "/classify": Route(labels.ClassifyBody, labels.classify),
    "/pooling": Route(pooling.TaskBody, pooling.pool),
    **dict.fromkeys(("/score", "/v1/score"), Route(pooling.ScoreBody, pooling.score)),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), Route(pooling.RerankBody, pooling.rerank)),
}
# Batch files cannot use these.
OLLAMA_ROUTES = {
    "/api/chat": Route(ollama_chat.OllamaChatBody, ollama_chat.prepare),
    "/api/generate": Route(generate.OllamaGenerateBody, generate.prepare),
    "/api/embed": Route(embed.OllamaEmbedBody, embed.embed),
    "/api/embeddings": Route(embed.OllamaEmbeddingsBody, embed.embed_one),
}
ADAPTER_ROUTES = {
    "/v1/load_lora_adapter": Route(adapters.LoadBody, adapters.load, uses_engine=False),
    "/v1/unload_lora_adapter": Route(adapters.UnloadBody, adapters.unload, uses_engine=False),
}
