"""What the server refuses, and that it goes on afterwards."""

import socket

import pytest

import uzaleat
from tests.serving.servers import serving, until, user
from uzaleat.serving import limits

CHAT = "/v1/chat/completions"
ASK = {"messages": user("cat"), "max_tokens": 1}
ENDLESS = {"messages": user("cat"), "max_tokens": limits.MAX_REPLY_TOKENS, "logit_bias": {"97": 100}, "stream": True}


def with_schema(schema):
    return ASK | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


BAD = {
    "no JSON": (b"{'messages': []}", "not JSON", None),
    "no UTF-8": (b'{"a": "\xff"}', "not JSON", None),
    "deep nesting": (b"[" * 100_000, "not JSON", None),
    "a list": (b"[]", "JSON object", None),
    "no messages": ({}, "required", "messages"),
    "a role": ({"messages": [{"role": "king", "content": "a"}]}, "'user'", "messages[0].role"),
    "an image": ({"messages": user([{"type": "image_url"}])}, "'text'", "messages[0].content[0].type"),
    "a range": (ASK | {"top_p": 7}, "top_p must be", "top_p"),
    "NaN": (ASK | {"temperature": float("nan")}, "temperature must be", "temperature"),
    "a long reply": (ASK | {"max_tokens": limits.MAX_REPLY_TOKENS + 1}, "32768", "max_tokens"),
    "many stops": (ASK | {"stop": ["a"] * 17}, "16", "stop"),
    "tools": (ASK | {"tools": [{"type": "function"}]}, "not supported", "tools"),
    "a bias": (ASK | {"logit_bias": {"99999": 1}}, "99999", "logit_bias"),
    "a schema's type": (with_schema({"type": "cat"}), "cannot be enforced", "response_format"),
    "a schema's keyword": (with_schema({"not": {}, "x-guidance": {"lenient": True}}), "not", "response_format"),
    "a schema that nothing fits": (with_schema({"enum": []}), "cannot be enforced", "response_format"),
    "a schema in the wrong place": (
        ASK | {"response_format": {"type": "json_schema", "json_schema": {"type": "integer"}}},
        "required",
        "response_format.json_schema.schema",
    ),
    "a long prompt": ({"messages": user("z" * 200)}, "limit is 192", "messages"),
    "a far longer one": ({"messages": user("z " * 400_000)}, "over 384", "messages"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_body_is_named(server, name):
    body, words, param = BAD[name]
    status, reply = server.ask(CHAT, body)
    assert (status, reply["error"]["type"], reply["error"]["param"]) == (400, "invalid_request_error", param)
    assert words in reply["error"]["message"]


def test_half_a_character_is_replaced(server):
    greedy = ASK | {"max_tokens": 9, "temperature": 0}
    replies = [server.ask(CHAT, greedy | {"messages": user(text)})[1] for text in ("cat\ud83d", "cat\ufffd")]
    assert replies[0]["choices"] == replies[1]["choices"]


def test_other_routes(server):
    assert server.ask("/v1/completions", {"prompt": [99999]})[1]["error"]["param"] == "prompt"
    assert server.ask("/v1/embeddings", {"input": "a"})[1]["error"]["code"] == "model_not_supported"
    found = [server.ask(path) for path in ("/docs", "/v1/nothing", CHAT)]
    assert [(status, "message" in reply["error"]) for status, reply in found] == [(404, True), (404, True), (405, True)]
    assert CHAT in server.ask("/chat/completions", ASK)[1]["error"]["message"]


def test_a_large_body_is_refused_before_it_is_sent(server):
    with server.begin(CHAT, {}, length=limits.MAX_BODY_BYTES + 1) as connection:
        assert b" 413 " in until(connection, b"body_too_large")
    assert server.ask(CHAT, iter([b" " * 2**16] * 17))[0] == 413  # in chunks, with no length


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
    ],
)
def test_other_sites_get_no_answer(server, headers, status):
    assert [server.ask(*request, **headers)[0] for request in ([CHAT, ASK], ["/v1/models"], ["/"])] == [status] * 3


def test_the_key(talker):
    with serving(talker, "--api-key=secret", "--host=0.0.0.0") as server:
        keys = ["", "Bearer secre", "Bearer s\xe9cret", "Basic secret", "bearer secret"]
        assert [server.ask(CHAT, ASK, Authorization=key, Host="proxy.example")[0] for key in keys] == [401] * 4 + [200]
        assert (server.ask("/v1/models")[0], server.ask("/")[0]) == (401, 200)
        assert "warning" not in server.said


def test_an_open_server_warns(talker, server):
    with serving(talker, "--host=0.0.0.0") as exposed:
        assert "anyone who can reach this machine" in exposed.said
    assert "http://127.0.0.1:" in server.said and "warning" not in server.said


def test_a_full_queue_says_to_retry_and_clients_that_go_free_it(talker):
    with serving(talker, "--slots=1") as server:
        first = server.begin(CHAT, ENDLESS)
        until(first, b'"content": "a')
        waiting = [server.begin(CHAT, ENDLESS | {"n": 16}) for _ in range(limits.MAX_WAITING // 16)]
        for connection in waiting:
            until(connection, b"assistant")
        with server.begin(CHAT, ASK | {"n": 16}) as refused:
            assert b"retry-after: 1" in until(refused, b"queue_full")
        for connection in (first, *waiting):
            connection.close()
        for _ in range(8):  # these would keep the one slot for minutes
            server.begin(CHAT, ENDLESS | {"stream": False, "n": 4}).close()
        assert server.client.with_options(max_retries=5).chat.completions.create(model="any", **ASK).choices
        with server.begin(CHAT, ENDLESS) as last:
            until(last, b'"content": "a')
            server.process.terminate()
            until(last, b"shutting_down")
        assert server.process.wait(60) == 143


def test_what_prevents_a_start(talker):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(uzaleat.UzaleatError, match="another --port"):
        uzaleat.serve(talker, port=taken.getsockname()[1])
    with pytest.raises(uzaleat.UzaleatError, match="not empty"):
        uzaleat.serve(talker, api_key="")
