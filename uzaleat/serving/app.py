"""The HTTP routes, as a FastAPI app, and each request's wait for its jobs on the model's thread."""

import asyncio
import json
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.resources import files
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from uzaleat.errors import UzaleatError
from uzaleat.generation.jobs import Job, News, Owner, Work
from uzaleat.generation.sequence import SequenceState
from uzaleat.monitor import Monitor
from uzaleat.serving.access import AccessMiddleware, read_body
from uzaleat.serving.errors import ApiError
from uzaleat.serving.replies import ChatReply, Json, Pieces, TextReply, embedding_reply
from uzaleat.serving.requests import Body, ChatBody, CompletionBody, EmbeddingBody, Writing
from uzaleat.serving.scheduling import RequestQueue
from uzaleat.serving.served import Served

Result = TypeVar("Result")
Asked = TypeVar("Asked", bound=Body)

_WATCHERS: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly

ENCODING_THREADS = 2  # more would take the model's cores, and each keeps the memory of its largest request
ROUTES = "/v1/chat/completions, /v1/completions, /v1/embeddings and /v1/models"
PAGE = {
    "/": ("chat.html", "text/html"),
    "/chat.css": ("chat.css", "text/css"),
    "/chat.js": ("chat.js", "text/javascript"),
}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or a proxy may hold the events back


def _gone() -> ApiError:
    return ApiError(400, "the client has gone")


class RequestContext(Generic[Work]):
    """Receives the output of one request's jobs, and cancels them if the client disconnects.

    It is made once the request's body has been read.
    """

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


def _json(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A JSON response in ASCII, which can quote even half a surrogate pair."""
    return Response(json.dumps(content), status, headers, "application/json")


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = f"; the routes are {ROUTES}" * (error.status_code == 404)
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}{routes}")
    refusal = ApiError.of_failure(error)
    return _json(refusal.body, refusal.status, refusal.headers)


def _page_file(name: str, media_type: str) -> Callable[[], Response]:
    content = (files("uzaleat.serving") / "page" / name).read_bytes()
    return lambda: Response(content, headers=PAGE_HEADERS, media_type=media_type)


class _Api:
    def __init__(self, served: Served, monitor: Monitor) -> None:
        self._served, self._monitor = served, monitor
        self._encoders = ThreadPoolExecutor(ENCODING_THREADS)
        self._locks: WeakValueDictionary[Owner, asyncio.Lock] = WeakValueDictionary()

    def _card(self) -> Json:
        served = self._served
        usual = {"id": served.name, "object": "model", "created": served.created, "owned_by": "uzaleat"}
        return usual | {"context_length": served.context, "kind": served.kind, "sampling": served.sampling}

    async def models(self) -> Response:
        return _json({"object": "list", "data": [self._card()]})

    async def model(self, name: str) -> Response:
        if name != self._served.name:
            raise ApiError(404, f"there is no model {name!r}, only {self._served.name!r}", "model_not_found", "model")
        return _json(self._card())

    async def _accept(
        self, request: Request, kind: type[Asked], prepare: Callable[[Asked], list[Work]]
    ) -> tuple[Asked, RequestContext[Work]]:
        data, context = await read_body(request), RequestContext[Work](request, self._monitor)

        def encode() -> tuple[Asked, list[Work]]:
            return (body := kind.parse(data)), prepare(body)

        async def in_turn() -> tuple[Asked, list[Work]]:
            """Encodes the request under its program's and its address's locks, so a backlog delays only its owner."""
            program, address = (
                self._locks.setdefault(one, asyncio.Lock()) for one in (context.program, context.address)
            )
            async with program, address:
                return await asyncio.wrap_future(self._encoders.submit(encode))

        try:
            body, works = await context.unless_gone(in_turn())
        except UzaleatError as error:
            raise ApiError.of_request(error) from error
        context.join(self._served.queue, works, isinstance(body, Writing) and body.stream)
        return body, context

    async def _answer(
        self, kind: type[TextReply], body: Writing, context: RequestContext[SequenceState], openings: list[str]
    ) -> Response:
        reply = kind(self._served.name, body, context.jobs, openings)
        if body.stream:
            return StreamingResponse(reply.events(context.pieces()), 200, STREAM_HEADERS, "text/event-stream")
        await context.finish()
        return _json(reply.whole())

    async def chat(self, request: Request) -> Response:
        body, context = await self._accept(request, ChatBody, self._served.chat)
        return await self._answer(ChatReply, body, context, [""] * body.n)

    async def completions(self, request: Request) -> Response:
        body, context = await self._accept(request, CompletionBody, self._served.completion)
        openings = [self._served.text_of(prompt) if body.echo else "" for prompt in body.prompt for _ in range(body.n)]
        return await self._answer(TextReply, body, context, openings)

    async def embeddings(self, request: Request) -> Response:
        body, context = await self._accept(request, EmbeddingBody, self._served.embedding)
        await context.finish()
        return _json(embedding_reply(self._served.name, context.jobs[0].work, body.encoding_format == "base64"))


def make_app(served: Served, access: AccessMiddleware, monitor: Monitor) -> FastAPI:
    async def check_site(request: Request) -> None:
        access.check_site(request.headers)

    async def check_key(request: Request) -> None:
        access.check_key(request.headers)

    async def failed(request: Request, error: Exception) -> Response:
        monitor.warning(f"a request failed: {ApiError.of_failure(error)}")
        return await _refused(request, error)

    handlers: dict[Any, Any] = {ApiError: _refused, HTTPException: _refused, Exception: failed}
    # FastAPI's own pages of docs would fetch their scripts from elsewhere.
    app = FastAPI(openapi_url=None, dependencies=[Depends(check_site)], exception_handlers=handlers)
    api, routes = _Api(served, monitor), APIRouter(prefix="/v1", dependencies=[Depends(check_key)])
    routes.get("/models")(api.models)
    routes.get("/models/{name:path}")(api.model)
    routes.post("/chat/completions")(api.chat)
    routes.post("/completions")(api.completions)
    routes.post("/embeddings")(api.embeddings)
    app.include_router(routes)
    for path, file in PAGE.items():
        app.get(path)(_page_file(*file))
    return app
