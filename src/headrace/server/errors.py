"""Errors with an HTTP status, and their bodies in each API's shape."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from headrace.core.errors import HeadraceError, RequestError
from headrace.core.log import logger
from headrace.frontend.prompts import PromptTooLong

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


@dataclass
class OpenAiError:
    message: str
    type: str
    param: str | None
    code: str


@dataclass
class OpenAiRefusal:
    error: OpenAiError


@dataclass
class AnthropicError:
    type: str
    message: str


@dataclass
class AnthropicRefusal:
    type: Literal["error"]
    error: AnthropicError


@dataclass
class OllamaRefusal:
    error: str


def refusal_type(path: str) -> type[OpenAiRefusal | AnthropicRefusal | OllamaRefusal]:
    """It goes by the path without any root path, since a request may be refused before it has a route."""
    if f"{path}/".startswith("/api/"):
        return OllamaRefusal
    return AnthropicRefusal if "/v1/messages" in path else OpenAiRefusal


class ApiError(HeadraceError):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        self.status, self.param = status, param
        self.kind = _TYPES.get(status, "invalid_request_error")
        super().__init__(message, code=code or self.kind)

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, PromptTooLong):
            return _Overflow(error)
        if isinstance(error, RequestError):
            return cls(400, str(error), code=error.code)
        if isinstance(error, HeadraceError) and error.code in ("engine_stopped", "engine_stalled", "engine_sleeping"):
            return cls(503, str(error), code=error.code)
        logger.error("A request failed unexpectedly.", exc_info=error)
        return cls(500, "The server failed on this request. Its log has the cause; please report it.")

    @property
    def headers(self) -> dict[str, str]:
        if self.status in (429, 503):
            return {"Retry-After": "1"}
        return {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}

    def openai(self) -> dict[str, Any]:
        return asdict(OpenAiRefusal(OpenAiError(str(self), self.kind, self.param, str(self.code))))

    def anthropic(self) -> dict[str, Any]:
        return asdict(AnthropicRefusal("error", AnthropicError(self.kind, str(self))))

    def ollama(self) -> dict[str, Any]:
        """Its clients tell a missing model by these words."""
        return asdict(OllamaRefusal("model not found. " * (self.code == "model_not_found") + str(self)))

    def body_for(self, path: str) -> dict[str, Any]:
        if refusal_type(path) is OllamaRefusal:
            return self.ollama()
        return self.anthropic() if refusal_type(path) is AnthropicRefusal else self.openai()


class _Overflow(ApiError):
    """Clients compact their history only when they find their own API's words for this."""

    def __init__(self, error: PromptTooLong) -> None:
        super().__init__(400, str(error), code=error.code)
        self._counts = f"{error.num_tokens} tokens > {error.limit} maximum"

    def body_for(self, path: str) -> dict[str, Any]:
        body = super().body_for(path)
        if refusal_type(path) is AnthropicRefusal:
            body["error"]["message"] = f"prompt is too long: {self._counts}. {self}"
        elif "/v1/responses" in path:
            body["error"] |= {
                "message": f"Your input exceeds the context window of this model. {self}",
                "param": "input",
            }
        return body


def overloaded(reason: str) -> ApiError:
    return ApiError(429, f"{reason} Try again shortly.")
