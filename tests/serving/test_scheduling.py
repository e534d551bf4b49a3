"""Whose replies run, round by round, without HTTP."""

import random
import threading

import pytest

from uzaleat.generation.jobs import InTurn, Job
from uzaleat.serving.errors import ApiError
from uzaleat.serving.limits import MAX_WAITING
from uzaleat.serving.scheduling import RequestQueue

SLICE, ENDLESS = 10, 10**9


class Reply:
    def __init__(self, tokens, slots):
        self.tokens, self.slots, self.written, self.news = tokens, slots, 0, []


class Slots:
    """A model in which each reply writes a token a round."""

    def __init__(self, count=8):
        self.count, self.jobs, self.read_again = count, [], 0
        self.queue = RequestQueue(self, SLICE)

    def admit(self, job):
        if fits := sum(one.work.slots for one in [*self.jobs, job]) <= self.count:
            self.jobs.append(job)
            self.read_again += job.work.written
        return fits

    def preempt(self, job):
        self.jobs.remove(job)
        return job.work.written

    def advance(self):
        for job in self.jobs:
            job.steps += 1
            job.work.written += 1
        self.jobs = [job for job in self.jobs if job.work.written < job.work.tokens and not job.abandoned.is_set()]

    def ask(self, tokens=ENDLESS, n=1, address="here", program="script", slots=1):
        owners, abandoned = ((address,), (address, program), (object(),)), threading.Event()
        replies = [Reply(tokens, slots) for _ in range(n)]
        self.queue.join([Job(reply, reply.news.append, abandoned, owners) for reply in replies])
        return replies

    def run(self, rounds):
        for _ in range(rounds):
            self.queue.advance()


@pytest.mark.parametrize("slots", [1, 2])
def test_a_request_has_every_slot_only_until_another_comes(slots):
    model = Slots()
    greedy = model.ask(n=16)
    model.run(3)
    assert [reply.written for reply in greedy] == [3] * 8 + [0] * 8
    (other,) = model.ask(5, slots=slots)
    model.run(5)
    assert other.written == 5
    model.run(1)
    assert len(model.jobs) == 8


@pytest.mark.parametrize("other", [{"address": "there"}, {"program": "browser"}])
def test_many_requests_get_no_more_than_one_client_s_share(other):
    model = Slots()
    for _ in range(MAX_WAITING):
        model.ask()
    model.run(1)
    replies = model.ask(n=8, **other)
    model.run(200)
    assert sum(reply.written for reply in replies) == 4 * 200


def test_many_programs_get_no_more_than_their_address_s_share():
    model = Slots()
    for number in range(MAX_WAITING):
        model.ask(program=number)
    model.run(1)
    replies = model.ask(n=4, address="there")
    model.run(200)
    assert [reply.written for reply in replies] == [200] * 4


@pytest.mark.parametrize("count", [1, 8])
def test_equals_take_time_slices_and_seldom_read_again(count):
    model, replies = Slots(count), []
    for _ in range(3 * count):
        replies += model.ask()
    model.run(1000)
    assert min(reply.written for reply in replies) > 1000 / 3 / 2
    assert model.read_again < 1.5 * sum(reply.written for reply in replies)


@pytest.mark.parametrize("count", [1, 8])
def test_another_program_waits_for_one_time_slice_at_most(count):
    model = Slots(count)
    for _ in range(20):
        model.ask(n=2)
        model.run(13)
        (other,) = model.ask(1, program="browser")
        model.run(SLICE + 1)
        assert other.written


def test_short_replies_keep_their_order_and_are_never_preempted():
    model = Slots(2)
    replies = [reply for _ in range(6) for reply in model.ask(SLICE)]
    model.run(SLICE + 1)
    assert [reply.written for reply in replies] == [SLICE, SLICE, 1, 1, 0, 0] and not model.read_again


def test_a_stream_of_short_replies_does_not_starve_a_long_one():
    model = Slots(1)
    (long,) = model.ask(5 * SLICE)
    for _ in range(800):
        model.run(3)
        model.ask(3)
    assert long.written == 5 * SLICE


def test_a_full_queue_refuses_whoever_has_most_in_it():
    model = Slots()
    large = [model.ask(n=16) for _ in range(MAX_WAITING // 16)]
    with pytest.raises(ApiError, match="limit of 64"):
        model.ask(n=16)
    model.ask()
    assert [[news.status for news in request[-1].news] for request in large] == [[], [], [], [429]]

    model = Slots()
    for _ in range(MAX_WAITING):
        (last,) = model.ask()
    with pytest.raises(ApiError, match="limit of 64"):
        model.ask()
    assert not last.news
    model.ask(program="browser")
    assert last.news[0].status == 429


@pytest.mark.parametrize("seed", range(20))
def test_every_reply_of_any_mixture_ends(seed):
    draw = random.Random(seed)
    model, replies = Slots(draw.choice([2, 3, 8])), []
    for _ in range(16):
        who = {"address": draw.randrange(3), "program": draw.randrange(2), "slots": draw.choice([1, 1, 2])}
        replies += model.ask(draw.randint(1, 40), draw.randint(1, 4), **who)
        model.run(draw.randrange(8))
    model.run(sum(reply.tokens for reply in replies))
    assert [reply.written for reply in replies] == [reply.tokens for reply in replies]


def test_work_that_runs_alone_goes_on_after_another_s_turn():
    def spell(letters):
        while letters:
            yield letters.pop(0)

    queue, said = RequestQueue(InTurn(spell, lambda letters: 0), 2), []
    for word in "abcde", "XYZ":
        queue.join([Job(list(word), said.append, threading.Event(), ((word,),))])
    for _ in range(10):
        queue.advance()
    assert "".join(filter(None, said)) == "abXYcdZe" and said.count(None) == 2
