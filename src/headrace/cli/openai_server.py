"""The server behind `--url`, which speaks OpenAI's API."""

import http.client
import json
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from headrace.core.checks import show
from headrace.core.errors import HeadraceError, OptionError

Json = dict[str, Any]

_TIMEOUT_SECONDS = 600
_MAX_ERROR_BYTES, _MAX_ERROR_CHARACTERS = 1 << 16, 1000
_THIS_MACHINE = ("127.0.0.1", "localhost", "::1", "0.0.0.0")


class Refusal(HeadraceError):
    """The server's own error. One that ends a stream has the status 200."""

    def __init__(self, url: str, status: int, body: bytes) -> None:
        error: Any = body.decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            error = json.loads(error)["error"]
        details = error if isinstance(error, dict) else {}
        message = " ".join(str(details.get("message", error)).split())[:_MAX_ERROR_CHARACTERS]
        message += " Give the server's key with --api-key or HEADRACE_API_KEY." * (status == 401)
        subject = "The server" if details else url  # an error in another shape suggests a wrong address
        opening = "The stream ended with an error" if status == 200 else f"{subject} answered {status}"
        super().__init__(f"{opening}: {message}", code=str(details.get("code")))
        self.status = status


class OpenAiServer:
    """A missing field, or one of the wrong type, is explained if it is read within the `with` block."""

    def __init__(self, url: str, api_key: str | None) -> None:
        host = None
        with suppress(ValueError):
            host = urllib.parse.urlsplit(url).hostname
        if not (host and url.startswith(("http://", "https://"))):
            raise OptionError(f"--url is {show(url)}. Give one such as http://127.0.0.1:8000.")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise OptionError("--api-key has a character that no key has, such as a curly quote. Copy it again.")
        self.url = url.rstrip("/").removesuffix("/v1")
        self._api_key = api_key
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if host in _THIS_MACHINE else None))

    def usual_model(self) -> str:
        """One that generates, and if possible one that is loaded."""
        with self.answer("/v1/models") as answer:
            able = [model for model in answer["data"] if "completion" in model.get("capabilities", ["completion"])]
            if not able:
                raise HeadraceError(f"{self.url} serves no model that generates text. Start it with one.")
            return str(max(able, key=lambda model: bool(model.get("loaded")))["id"])

    @contextmanager
    def answer(self, path: str, body: Json | None = None) -> Iterator[Json]:
        with self._open(path, body) as response:
            yield json.load(response)

    @contextmanager
    def stream(self, path: str, body: Json) -> Iterator[Iterator[Json]]:
        """Its last chunk has the usage. Leaving the block hangs up, which stops the model."""

        def chunks() -> Iterator[Json]:
            for line in response:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    if (chunk := json.loads(data)).get("error"):
                        raise Refusal(self.url + path, 200, data)
                    yield chunk

        with self._open(path, body | {"stream": True, "stream_options": {"include_usage": True}}) as response:
            yield chunks()

    @contextmanager
    def _open(self, path: str, body: Json | None) -> Iterator[http.client.HTTPResponse]:
        url = self.url + path
        try:
            request = urllib.request.Request(
                url, json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
            )
            if self._api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
            with self._opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
                yield response
        except urllib.error.HTTPError as error:
            raise Refusal(url, error.code, error.read(_MAX_ERROR_BYTES)) from None
        except (OSError, http.client.HTTPException) as error:
            raise HeadraceError(
                f"Cannot reach {url} ({error}). Check --url, and that the server is running.", code="server_unreachable"
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise HeadraceError(f"{url} does not answer as OpenAI's API does ({error!r}). Check --url.") from None
