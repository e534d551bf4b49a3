"""A piece of work for the model, and what runs such jobs a little at a time: for the server, and for a whole file."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

Work = TypeVar("Work")
News = str | Exception | None  # a piece of text; or the job's end, by a failure or with all done
Owner = tuple[Hashable, ...]  # an address; a program at that address; or a request of that program


@dataclass(eq=False)
class Job(Generic[Work]):
    work: Work
    tell: Callable[[News], None]
    abandoned: threading.Event  # by its client
    owners: tuple[Owner, ...] = ()  # in the server: its address, its program and its request
    reused_tokens: int = 0  # of its prompt, which the model had read before
    has_begun: bool = False
    steps: int = 0  # since it was last admitted; a reply's steps are its tokens
    due: int = 0  # the round of the queue from which it may preempt an equal


class Runner(Protocol[Work]):
    @property
    def jobs(self) -> Sequence[Job[Work]]:
        """The jobs that are running."""

    def admit(self, job: Job[Work]) -> bool:
        """Starts a job if there is room, and says whether it did. A preempted job goes on from where it stood."""

    def preempt(self, job: Job[Work]) -> int:
        """Frees the job's room. Returns the tokens that it must read again to go on."""

    def advance(self) -> None:
        """Runs the jobs briefly, after which others may join. A failure is sent to the jobs that it ends."""


class InTurn(Generic[Work]):
    """Runs one job at a time. `start` gives the pieces that a work still lacks, and `length` its state's tokens."""

    def __init__(self, start: Callable[[Work], Iterator[str]], length: Callable[[Work], int]) -> None:
        self._start, self._length = start, length
        self._pieces: Iterator[str] = iter(())
        self.jobs: list[Job[Work]] = []

    def admit(self, job: Job[Work]) -> bool:
        if self.jobs:
            return False
        self.jobs, self._pieces = [job], self._start(job.work)
        return True

    def preempt(self, job: Job[Work]) -> int:
        self.jobs = []
        return self._length(job.work)

    def advance(self) -> None:
        (job,), news = self.jobs, None
        try:
            piece = None if job.abandoned.is_set() else next(self._pieces, None)
        except Exception as error:
            piece, news = None, error
        job.steps += 1
        job.tell(news or piece)
        if piece is None:
            self.jobs, self._pieces = [], iter(())
