"""One request's jobs, from the HTTP thread's side: their news as it comes, and their end when the client goes."""

import asyncio
import threading
from collections.abc import Sequence
from functools import partial
from typing import Generic

from starlette.requests import Request

from uzaleat.monitor import Monitor
from uzaleat.serving.jobs import Job, Line, News, Work
from uzaleat.serving.refusals import Refusal
from uzaleat.serving.replies import Pieces

_WATCHERS: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly


class Visit(Generic[Work]):
    def __init__(
        self, request: Request, line: Line[Work], works: Sequence[Work], streams: bool, monitor: Monitor
    ) -> None:
        self._loop, self._streams, self._monitor = asyncio.get_running_loop(), streams, monitor
        self._news: asyncio.Queue[tuple[int, News]] = asyncio.Queue()
        self._abandoned = threading.Event()
        self.jobs = [Job(work, partial(self._tell, index), self._abandoned) for index, work in enumerate(works)]
        line.join(self.jobs)
        _WATCHERS.add(watcher := asyncio.create_task(self._watch(request)))
        watcher.add_done_callback(_WATCHERS.discard)

    def _tell(self, index: int, news: News) -> None:
        """On the model's thread."""
        if not isinstance(news, str) or (news and self._streams):
            self._loop.call_soon_threadsafe(self._news.put_nowait, (index, news))

    async def _watch(self, request: Request) -> None:
        """The server reports a disconnection when the client goes, and also when the response is complete."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._abandoned.set()
        self._news.put_nowait((0, Refusal(400, "the client has gone")))

    async def pieces(self) -> Pieces:
        running = len(self.jobs)
        while running:
            index, news = await self._news.get()
            if isinstance(news, Exception):
                if (refusal := Refusal.of_failure(news)).status == 500:
                    self._monitor.warning(f"a request failed: {refusal}")
                raise refusal
            running -= news is None
            yield index, news
            await asyncio.sleep(0)  # a backlog must neither hold up other clients, nor hide that this one has gone

    async def finish(self) -> None:
        async for _ in self.pieces():
            pass
