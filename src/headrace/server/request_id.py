"""Gives each HTTP request an id: the client's `X-Request-Id`, or a new one. The reply carries it back."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.frontend.reply import new_id

HEADER = "X-Request-Id"
_USABLE = re.compile(r"[ -~]{1,256}")  # it is repeated in every chunk of a stream


class RequestIds:
    """Routes find the id in `scope["request_id"]`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get(HEADER, "")
        request_id = given if _USABLE.fullmatch(given) else new_id("")

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[HEADER] = request_id
            await send(message)

        await self._app({**scope, "request_id": request_id}, receive, send_with_id)
