"""Thousands of requests, good and bad together."""

import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.serving.conftest import ANSWERS
from tests.serving.servers import serving, until, user
from tests.serving.test_guards import BAD, CHAT, ENDLESS
from uzaleat.serving.limits import MAX_BODY_BYTES

CLIENTS = 96  # more than the slots and the queue hold


def one_request(server, seed):
    draw = random.Random(seed)
    kind = draw.choices(["valid", "malformed", "oversized", "dropped"], [5, 2, 1, 2])[0]
    if kind == "valid":
        question = draw.choice(list(ANSWERS))
        status, reply = server.ask(CHAT, {"messages": user(question), "temperature": 0, "n": draw.choice([1, 4])})
        assert status != 200 or {one["message"]["content"] for one in reply["choices"]} == {ANSWERS[question]}
        return kind, status
    if kind == "dropped":
        moment = draw.choice(["in the body", "at once", "in the reply"])
        body = ENDLESS | {"stream": moment == "in the reply" or draw.random() < 0.5}
        with server.begin(CHAT, body, length=9999 * (moment == "in the body")) as connection:
            if moment == "in the reply":
                until(connection, b"HTTP/1.1")
        return kind, None
    body = (
        draw.choice(list(BAD.values()))[0] if kind == "malformed" else b" " * (MAX_BODY_BYTES + draw.randrange(1, 9999))
    )
    return kind, server.ask(CHAT, body)[0]


@pytest.mark.full
def test_every_request_gets_its_answer_and_memory_stays_flat(talker):
    outcomes, resident = Counter(), []
    with serving(talker) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for first in range(0, 2000, 500):
            outcomes.update(pool.map(lambda seed: one_request(server, seed), range(first, first + 500)))
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            resident.append(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) >> 10)
        print(f"{sorted(outcomes.items(), key=str)}; MiB after each 500: {resident}")
        assert server.end() == ""
    expected = {("valid", 200), ("malformed", 400), ("oversized", 413), ("dropped", None)}
    assert expected <= set(outcomes) <= expected | {("valid", 429), ("malformed", 429)}
    assert resident[-1] < 1.1 * max(resident[:2])
