"""Closes idle and stalled connections, so that they cannot keep others out."""

import asyncio
from collections import Counter
from typing import Any, cast

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from uzaleat.serving import limits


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
