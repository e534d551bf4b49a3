"""Checks a request's API key, origin and body size, and closes stalled connections that could keep others out."""

import asyncio
import ipaddress
import secrets
import socket
from collections import Counter
from contextlib import suppress
from typing import Any, cast

import h11
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from uvicorn.protocols.http.h11_impl import H11Protocol

from uzaleat.serving import limits
from uzaleat.serving.errors import ApiError


def _host_name(host: str) -> str:
    """The name in a Host header, without the port or an IPv6 address's brackets."""
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _is_address(name: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return False


class AccessMiddleware:
    """Checks the API key, host and origin, since another site's page could reach its visitor's own server.

    It may call it directly, which shows in `Origin`. Or it may point its own name at that machine, which shows in
    `Host`, and is no use to it where there is a key.
    """

    def __init__(self, api_key: str | None, host: str) -> None:
        self._key = api_key
        own = socket.gethostname().lower()
        self._names = {"localhost", host.lower(), own, f"{own}.local", "host.docker.internal"}

    def check_site(self, headers: Headers) -> None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        is_visit = headers.get("sec-fetch-dest") == "document"  # by a link, after which that site sees nothing
        is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_visit
        if is_foreign or (origin is not None and origin.lower().partition("://")[2] != host):
            raise ApiError(403, "this server does not answer other sites' pages", "cross_origin")
        if not (self._key or (name := _host_name(host)) in self._names or _is_address(name)):
            message = f"to be reached as {name}, the server needs --api-key; or use its address"
            raise ApiError(403, message, "unknown_host")

    def check_key(self, headers: Headers) -> None:
        if not self._key:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), self._key.encode()):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise ApiError(401, message, "invalid_api_key")


async def read_body(request: Request) -> bytes:
    too_large = f"the body is over the limit of {limits.MAX_BODY_BYTES:,} bytes"
    if int(request.headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
        raise ApiError(413, too_large, "body_too_large")
    body = bytearray()
    try:
        async with asyncio.timeout(limits.MAX_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > limits.MAX_BODY_BYTES:
                    raise ApiError(413, too_large, "body_too_large")
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {limits.MAX_BODY_SECONDS} seconds", "timeout") from None
    except ClientDisconnect:
        raise ApiError(400, "the body was cut off") from None
    return bytes(body)


class Connection(H11Protocol):
    """An HTTP connection with timeouts. uvicorn's waits for ever for headers, and for a client to read."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._address = self.client and self.client[0]
        self._since, self._unsent = self.loop.time(), 0
        self._timer: asyncio.TimerHandle = self.loop.call_later(limits.MAX_STALL_SECONDS, self._check)
        if len(self.connections) > limits.MAX_CONNECTIONS:
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._since = self.loop.time()
        self._check_later()
        super().on_response_complete()

    @property
    def _is_answering(self) -> bool:
        return self.conn.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY)

    @property
    def _is_idle(self) -> bool:
        """Whether the server waits for the client to send something."""
        return not self._is_answering or self.conn.their_state is h11.SEND_BODY

    def _check_later(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(limits.MAX_STALL_SECONDS, self._check)

    def _check(self) -> None:
        """Closes the connection if it has stalled. A slow body is left to `read_body`, which can still answer."""
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        if self._unsent == before if self._unsent else not self._is_answering:
            self._drop()
        else:
            self._check_later()

    def _make_room(self) -> None:
        """Closes one connection of the address that has most: the one idle longest, or else the newest."""
        everyone = cast(set[Connection], self.connections)
        shares = Counter(one._address for one in everyone)

        def rank(one: Connection) -> tuple[int, bool, float]:
            return shares[one._address], one._is_idle, -one._since if one._is_idle else one._since

        max(everyone - {self}, key=rank)._drop()

    def _drop(self) -> None:
        self.connections.discard(self)  # at once, for a burst of new ones to count on
        self.transport.abort()
