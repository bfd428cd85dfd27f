"""Who may use the server. A guard covers every path, so a new route cannot be forgotten."""

import hmac
import ipaddress
import os
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.core.checks import show
from headrace.server.errors import ApiError
from headrace.server.post_handler import error_response, path_of

_HEALTH_PATHS = ("/health", "/ping")


def is_health_check(scope: Scope) -> bool:
    return path_of(scope) in _HEALTH_PATHS


class KeyGuard:
    """It puts the index of the request's key into `scope["tenant"]`."""

    def __init__(self, app: ASGIApp, keys: list[str], open_paths: Collection[str]) -> None:
        self._app = app
        self._keys = [os.fsencode(key.strip()) for key in keys]
        self._open_paths = {*_HEALTH_PATHS, *open_paths}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (tenant := self._tenant(scope)) is not None or path_of(scope) in self._open_paths:
            await self._app({**scope, "tenant": tenant or 0}, receive, send)
        else:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or as `x-api-key`."
            await error_response(ApiError(401, message, code="invalid_api_key"), scope)(scope, receive, send)

    def _tenant(self, scope: Scope) -> int | None:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for offered in (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            for index, key in enumerate(self._keys):
                if hmac.compare_digest(offered.encode("latin-1"), key):
                    return index
        return None


class OriginGuard:
    """For a server on loopback without a key, which any web page in the user's browser could otherwise use.

    CORS alone would not do: a browser sends a plain POST before it looks at the reply's headers.
    """

    def __init__(self, app: ASGIApp, allowed_origins: Collection[str]) -> None:
        self._app = app
        self._allowed = allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin")
        if origin is None or origin in self._allowed or "*" in self._allowed or not _is_foreign(origin):
            await self._app(scope, receive, send)
        else:
            message = (
                f"The web page at {show(origin)} may not use this server. "
                "Start the server with that origin in --allowed-origins, or with an --api-key."
            )
            await error_response(ApiError(403, message, code="foreign_origin"), scope)(scope, receive, send)


def _is_foreign(origin: str) -> bool:
    """Any site can make its origin "null", with a sandboxed frame. Other schemes are desktop apps' and extensions'."""
    try:
        parts = urlsplit(origin)
        if parts.scheme not in ("http", "https"):
            return not parts.scheme
        if f".{parts.hostname}".endswith(".localhost"):
            return False
        address = ipaddress.ip_address(parts.hostname or "")
    except ValueError:
        return True
    return not (address.is_loopback or address.is_unspecified)
