"""Maps a function over a stream in forked processes, in order, with one item in hand for each.

The standard pools read ahead without bound, or outlive a parent that is killed. These processes end with their pipe.
"""

import itertools
import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from uzaleat.errors import UzaleatError

Item = TypeVar("Item")
Result = TypeVar("Result")


def forked_map(function: Callable[[Item], Result], items: Iterable[Item], processes: int) -> Iterator[Result]:
    context = multiprocessing.get_context("fork")
    pipes: list[Connection] = []
    servers = []
    try:
        for _ in range(processes):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            server = context.Process(target=_serve, args=(function, theirs, pipes), daemon=True)
            server.start()
            servers.append(server)
            theirs.close()
        busy: deque[Connection] = deque()
        for pipe, item in zip(itertools.cycle(pipes), items):
            done = [_receive(busy.popleft())] if len(busy) == processes else []
            with suppress(ConnectionError):  # receiving will tell
                pipe.send(item)
            busy.append(pipe)
            yield from done
        yield from map(_receive, busy)
    finally:
        for pipe in pipes:
            pipe.close()
        for server in servers:  # so that their memory is back before training starts
            server.join()


def _receive(pipe: Connection) -> Any:
    try:
        result = pipe.recv()
    except (EOFError, OSError):
        raise UzaleatError(
            "Preparing the data failed: one of its processes ended, perhaps for lack of memory."
        ) from None
    if isinstance(result, Exception):
        raise result
    return result


def _serve(function: Callable[[Any], Any], pipe: Connection, others: list[Connection]) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the library's threads did not come through the fork
    for other in others:
        other.close()
    with suppress(EOFError, OSError):
        while True:
            item = pipe.recv()
            try:
                result = function(item)
            except Exception as error:
                result = error
            pipe.send(result)
