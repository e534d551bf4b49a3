"""Whatever one client does, another gets its answer."""

import socket
from contextlib import ExitStack, suppress

import pytest

from tests.serving.conftest import ANSWERS
from tests.serving.servers import PATIENCE, serving, until, user
from tests.serving.test_guards import CHAT, ENDLESS
from uzaleat.serving import limits

HASTY = "from uzaleat.serving import limits; limits.MAX_STALL_SECONDS = 0.3"
PROMPTS = {name: value for name, value in ENDLESS.items() if name != "messages"} | {"prompt": ["a"] * 16}
GREEDY = {
    "choices": [(CHAT, ENDLESS | {"n": 8})],
    "prompts": [("/v1/completions", PROMPTS)],
    "requests": [(CHAT, ENDLESS)] * 12,
    "a full queue": [(CHAT, ENDLESS | {"n": 8})] + [(CHAT, ENDLESS | {"n": 16})] * 4,
}
UNFINISHED = {
    "nothing": b"",
    "headers": b"POST /v1/completions HTTP/1.1\r\nHost: loc",
    "body": b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{",
}


def answer(server):
    status, reply = server.ask(CHAT, {"messages": user("cat"), "temperature": 0})
    assert status == 200, reply
    return reply["choices"][0]["message"]["content"]


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), PATIENCE)


def rest_of(connection):
    """All that comes until the server closes it."""
    received = bytearray()
    with suppress(ConnectionResetError):
        while piece := connection.recv(2**16):
            received += piece
    return received


def arrived(connection):
    received = bytearray()
    connection.setblocking(False)
    with suppress(BlockingIOError):
        while piece := connection.recv(2**20):
            received += piece
    return received


@pytest.mark.parametrize("name", GREEDY)
def test_a_client_is_answered_while_another_s_long_replies_go_on(server, name):
    with ExitStack() as stack:
        streams = []
        for request in GREEDY[name]:
            streams.append(stack.enter_context(server.begin(*request)))
            until(streams[-1], b"data: ")
        assert answer(server) == ANSWERS["cat"]
        assert not any(b'"length"' in arrived(stream) for stream in streams)


@pytest.mark.parametrize("name", UNFINISHED)
def test_idle_connections_make_room_and_a_reply_under_way_stays(server, name):
    with ExitStack() as stack:
        until(stream := stack.enter_context(server.begin(CHAT, ENDLESS)), b"data: ")
        idle = []
        for count in range(limits.MAX_CONNECTIONS + 20):
            idle.append(stack.enter_context(connect(server)))
            idle[-1].sendall(UNFINISHED[name])
            if count % 100 == 0:  # so that none waits for room in the listener's backlog
                server.ask("/v1/models")
        assert answer(server) == ANSWERS["cat"]
        assert rest_of(idle[0]) == b""
        arrived(stream)
        stream.settimeout(PATIENCE)
        until(stream, b"data: ")


@pytest.fixture(scope="module")
def hasty(talker):
    with serving(talker, before=HASTY) as running:
        yield running
        assert running.end() == ""


def test_headers_that_trickle_in_are_cut_off(hasty):
    with connect(hasty) as silent, connect(hasty) as slow:
        until_answered = b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n\r\n"
        slow.sendall(until_answered)
        until(slow, b"context_length")
        slow.sendall(UNFINISHED["headers"])
        slow.settimeout(0.05)
        with pytest.raises(ConnectionError):
            for _ in range(200):
                slow.sendall(b"a")
                with suppress(TimeoutError):
                    slow.recv(999)
        assert rest_of(silent) == b""


@pytest.mark.full
def test_a_client_that_never_reads_is_cut_off_and_one_that_reads_is_not(hasty):
    request = b"GET /chat.js HTTP/1.1\r\nHost: localhost\r\n\r\n" * 100
    with hasty.begin(CHAT, ENDLESS) as reading, connect(hasty) as deaf:
        with pytest.raises(ConnectionError):
            while True:
                deaf.sendall(request)
                until(reading, b"data: ")
        arrived(reading)
        reading.settimeout(PATIENCE)
        until(reading, b"data: ")
