"""Checks a request's API key, origin and body size."""

import asyncio
import ipaddress
import secrets
import socket
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request

from uzaleat.serving.errors import ApiError
from uzaleat.serving.limits import MAX_BODY_BYTES, MAX_BODY_SECONDS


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
    too_large = f"the body is over the limit of {MAX_BODY_BYTES:,} bytes"
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise ApiError(413, too_large, "body_too_large")
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise ApiError(413, too_large, "body_too_large")
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {MAX_BODY_SECONDS} seconds", "timeout") from None
    except ClientDisconnect:
        raise ApiError(400, "the body was cut off") from None
    return bytes(body)
