"""The HTTP thread's side of a request: receives its jobs' output, and cancels them if the client disconnects."""

import asyncio
import threading
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Generic, TypeVar

from starlette.requests import Request

from uzaleat.monitor import Monitor
from uzaleat.serving.errors import ApiError
from uzaleat.serving.jobs import Job, News, Owner, Work
from uzaleat.serving.replies import Pieces
from uzaleat.serving.scheduling import RequestQueue

Result = TypeVar("Result")

_WATCHERS: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly


def _gone() -> ApiError:
    return ApiError(400, "the client has gone")


class RequestContext(Generic[Work]):
    """One request's jobs. It is made once the request's body has been read."""

    def __init__(self, request: Request, monitor: Monitor) -> None:
        self._loop, self._streams, self._monitor = asyncio.get_running_loop(), False, monitor
        self._news: asyncio.Queue[tuple[int, News]] = asyncio.Queue()
        self._abandoned = threading.Event()
        self.address: Owner = (request.client and request.client.host,)
        self.program: Owner = (*self.address, request.headers.get("user-agent"))
        self.jobs: list[Job[Work]] = []
        self._watcher = asyncio.create_task(self._watch(request))
        _WATCHERS.add(self._watcher)
        self._watcher.add_done_callback(_WATCHERS.discard)

    async def unless_gone(self, awaited: Awaitable[Result]) -> Result:
        """Awaits it, but cancels it if the client disconnects, so that dead requests cannot pile up."""
        task = asyncio.ensure_future(awaited)
        await asyncio.wait([task, self._watcher], return_when=asyncio.FIRST_COMPLETED)
        if task.cancel():
            raise _gone()
        return task.result()

    def join(self, queue: RequestQueue[Work], works: Sequence[Work], streams: bool) -> None:
        self._streams, owners = streams, (self.address, self.program, (object(),))
        self.jobs = [Job(work, partial(self._tell, at), self._abandoned, owners) for at, work in enumerate(works)]
        queue.join(self.jobs)

    def _tell(self, index: int, news: News) -> None:
        """Passes a job's output from the model's thread to the event loop."""
        if not isinstance(news, str) or (news and self._streams):
            self._loop.call_soon_threadsafe(self._news.put_nowait, (index, news))

    async def _watch(self, request: Request) -> None:
        """Waits for the disconnection, which the server also reports when the response is complete."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._abandoned.set()
        self._news.put_nowait((0, _gone()))

    async def pieces(self) -> Pieces:
        running = len(self.jobs)
        while running:
            index, news = await self._news.get()
            if isinstance(news, Exception):
                if (refusal := ApiError.of_failure(news)).status == 500:
                    self._monitor.warning(f"a request failed: {refusal}")
                raise refusal
            running -= news is None
            yield index, news
            await asyncio.sleep(0)  # a backlog must neither hold up other clients, nor hide that this one has gone

    async def finish(self) -> None:
        async for _ in self.pieces():
            pass
