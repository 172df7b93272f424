"""What a request must get past before any route reads it: the key, the host and the size."""

from __future__ import annotations

import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LARGEST_BODY, LARGEST_UPLOAD = 4 << 20, 25 << 20
HEALTH, TRANSCRIPTIONS = "/health", "/v1/audio/transcriptions"
_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


def error_body(status: int, message: str) -> dict[str, object]:
    message = message.encode(errors="replace").decode()
    return {
        "error": {"message": message, "type": _KINDS.get(status, "invalid_request_error"), "param": None, "code": None}
    }


def error_response(status: int, message: str) -> JSONResponse:
    return JSONResponse(error_body(status, message), status, {"Retry-After": "1"} if status == 429 else None)


def is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass
class Gate:
    app: ASGIApp
    api_key: str | None
    is_for_this_machine: bool
    """Then, without a key, it is closed to web pages: a browser would let any of them reach a local port."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == HEALTH:
            return await self.app(scope, receive, send)
        left = limit = LARGEST_UPLOAD if scope["path"] == TRANSCRIPTIONS else LARGEST_BODY
        headers, too_large = Headers(scope=scope), f"the body may have at most {limit} bytes"
        if refusal := self._refusal(headers):
            return await error_response(*refusal)(scope, receive, send)
        if int(headers.get("content-length", 0)) > limit:
            return await error_response(413, too_large)(scope, receive, send)

        async def receive_within_limit() -> Message:
            nonlocal left
            message = await receive()
            if (left := left - len(message.get("body", b""))) < 0:
                raise HTTPException(413, too_large)
            return message

        return await self.app(scope, receive_within_limit, send)

    def _refusal(self, headers: Headers) -> tuple[int, str] | None:
        if self.api_key is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_right = scheme.lower() == "bearer" and hmac.compare_digest(
                given.encode("latin-1"), self.api_key.encode()
            )
            return None if is_right else (401, "the API key is missing or wrong; send it as Authorization: Bearer KEY")
        origins = f"//{headers.get('host', 'localhost')}", headers.get("origin", "//localhost")
        if self.is_for_this_machine and not all(map(_names_this_machine, origins)):
            return 403, "a request for another host, or from a web page, needs a server that has an API key"
        return None


def _names_this_machine(url: str) -> bool:
    try:
        return is_local(urlsplit(url).hostname or "")
    except ValueError:
        return False
