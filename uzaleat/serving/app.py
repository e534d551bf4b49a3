"""The HTTP routes, as a FastAPI app."""

import asyncio
import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from uzaleat.errors import UzaleatError
from uzaleat.generation.sequence import SequenceState
from uzaleat.monitor import Monitor
from uzaleat.serving.access import AccessMiddleware, read_body
from uzaleat.serving.context import RequestContext
from uzaleat.serving.errors import ApiError
from uzaleat.serving.jobs import Owner, Work
from uzaleat.serving.replies import ChatReply, Json, TextReply, embedding_reply
from uzaleat.serving.requests import Body, ChatBody, CompletionBody, EmbeddingBody, Writing
from uzaleat.serving.served import Served

Asked = TypeVar("Asked", bound=Body)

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
        return usual | {"context_length": served.context, "kind": served.kind}

    async def models(self) -> Response:
        return _json({"object": "list", "data": [self._card()]})

    async def model(self, name: str) -> Response:
        if name != self._served.name:
            raise ApiError(404, f"there is no model {name!r}, only {self._served.name!r}", "model_not_found", "model")
        return _json(self._card())

    async def _accept(
        self, request: Request, kind: type[Asked], prepare: Callable[[Asked], list[Work]]
    ) -> tuple[Asked, RequestContext[Work]]:
        data, visit = await read_body(request), RequestContext[Work](request, self._monitor)

        def encode() -> tuple[Asked, list[Work]]:
            return (body := kind.parse(data)), prepare(body)

        async def in_turn() -> tuple[Asked, list[Work]]:
            """Encodes the request under its program's and its address's locks, so a backlog delays only its owner."""
            program, address = (self._locks.setdefault(one, asyncio.Lock()) for one in (visit.program, visit.address))
            async with program, address:
                return await asyncio.wrap_future(self._encoders.submit(encode))

        try:
            body, works = await visit.unless_gone(in_turn())
        except UzaleatError as error:
            raise ApiError.of_request(error) from error
        visit.join(self._served.queue, works, isinstance(body, Writing) and body.stream)
        return body, visit

    async def _answer(
        self, kind: type[TextReply], body: Writing, visit: RequestContext[SequenceState], openings: list[str]
    ) -> Response:
        reply = kind(self._served.name, body, visit.jobs, openings)
        if body.stream:
            return StreamingResponse(reply.events(visit.pieces()), 200, STREAM_HEADERS, "text/event-stream")
        await visit.finish()
        return _json(reply.whole())

    async def chat(self, request: Request) -> Response:
        body, visit = await self._accept(request, ChatBody, self._served.chat)
        return await self._answer(ChatReply, body, visit, [""] * body.n)

    async def completions(self, request: Request) -> Response:
        body, visit = await self._accept(request, CompletionBody, self._served.completion)
        openings = [self._served.text_of(prompt) if body.echo else "" for prompt in body.prompt for _ in range(body.n)]
        return await self._answer(TextReply, body, visit, openings)

    async def embeddings(self, request: Request) -> Response:
        body, visit = await self._accept(request, EmbeddingBody, self._served.embedding)
        await visit.finish()
        return _json(embedding_reply(self._served.name, visit.jobs[0].work, body.encoding_format == "base64"))


def make_app(served: Served, door: AccessMiddleware, monitor: Monitor) -> FastAPI:
    async def check_site(request: Request) -> None:
        door.check_site(request.headers)

    async def check_key(request: Request) -> None:
        door.check_key(request.headers)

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
