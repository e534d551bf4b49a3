"""The queue that shares the model among jobs, which the HTTP thread hands to the model's thread.

It is fair among addresses, then among the programs at one address, then among a program's requests.
"""

import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Generic, NoReturn

from uzaleat.generation.jobs import Job, Owner, Runner, Work
from uzaleat.serving.errors import ApiError
from uzaleat.serving.limits import MAX_WAITING


class Shares(Generic[Work]):
    """Counts some jobs by owner."""

    def __init__(self, jobs: Iterable[Job[Work]]) -> None:
        self.counts: Counter[Owner] = Counter(owner for job in jobs for owner in job.owners)

    def of(self, job: Job[Work]) -> list[int]:
        """The counts for the job's address, program and request."""
        return [self.counts[owner] for owner in job.owners]


class RequestQueue(Generic[Work]):
    """A fair queue with preemption. Any thread may call `join`; one calls `serve`.

    Free room goes to whoever has least. With none free, a waiting job preempts one whose owner has two more than its
    own. If its own has nothing, it also preempts one that has had a time slice of `slice_steps`.
    """

    def __init__(self, runner: Runner[Work], slice_steps: int) -> None:
        self._runner, self._slice_steps = runner, slice_steps
        self._waiting: list[Job[Work]] = []  # the oldest first
        self._changed = threading.Condition()
        self._round = 0
        self._closed = False

    def join(self, jobs: Sequence[Job[Work]]) -> None:
        """Takes the jobs of one request. A full queue refuses the largest request of whoever has most in it."""
        with self._changed:
            if self._closed:
                raise _closing()
            self._forget_abandoned()
            queued, refused = [*(job for job in self._waiting if not job.has_begun), *jobs], []
            while len(queued) > MAX_WAITING:
                if (largest := max(reversed(queued), key=Shares(queued).of)) in jobs:
                    raise _full()
                refused.append(largest)
                queued = [job for job in queued if job.owners != largest.owners]
            for job in refused:
                job.tell(_full())
                job.abandoned.set()
            for job in jobs:
                job.due = self._round
            self._waiting += jobs
            self._changed.notify()

    def serve(self) -> NoReturn:
        """Runs jobs until Ctrl-C or another signal raises."""
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._waiting or self._runner.jobs)
                self.advance()
        finally:
            with self._changed:
                self._closed = True
                for job in (*self._runner.jobs, *self._waiting):
                    job.tell(_closing())

    def advance(self) -> None:
        """One round: settles which jobs run, and runs them a little."""
        with self._changed:
            self._forget_abandoned()
            while self._waiting and self._rearrange():
                pass
            self._round += 1
        if self._runner.jobs:
            self._runner.advance()

    def _forget_abandoned(self) -> None:
        self._waiting = [job for job in self._waiting if not job.abandoned.is_set()]

    def _rearrange(self) -> bool:
        """Starts one job, if it can."""
        shares = Shares(self._runner.jobs)
        firsts: dict[tuple[Owner, ...], Job[Work]] = {}  # of each request
        for job in self._waiting:
            firsts.setdefault(job.owners, job)
        order = sorted(firsts.values(), key=lambda job: (shares.of(job), job.due))
        if self._start(order[0]):
            return True
        for job in order:
            while victim := self._victim(job, shares):  # guidance may need two
                self._preempt(victim)
                if self._start(job):
                    return True
                shares = Shares(self._runner.jobs)
        return False

    def _start(self, job: Job[Work]) -> bool:
        if admitted := self._runner.admit(job):
            self._waiting.remove(job)
            job.has_begun, job.steps = True, 0
        return admitted

    def _victim(self, job: Job[Work], shares: Shares[Work]) -> Job[Work] | None:
        def gives_way(running: Job[Work]) -> bool:
            for its_owner, owner in zip(running.owners, job.owners, strict=True):
                if its_owner != owner:
                    its_share, share = shares.counts[its_owner], shares.counts[owner]
                    is_turn = not share and running.steps >= self._slice_steps and job.due <= self._round
                    return is_turn or its_share >= share + 2
            return False

        return max(filter(gives_way, self._runner.jobs), key=lambda one: (shares.of(one), one.steps), default=None)

    def _preempt(self, victim: Job[Work]) -> None:
        """Requeues a job. It waits longer the more it must read again and the more wait, which bounds that cost."""
        crowding = 1 + len(self._waiting) // len(self._runner.jobs)
        due = self._round + crowding * self._runner.preempt(victim)
        self._waiting.append(victim)
        for job in self._waiting:
            if job.owners == victim.owners:
                job.due = due


def _full() -> ApiError:
    return ApiError(429, f"the queue is at its limit of {MAX_WAITING} replies; try again soon", "queue_full")


def _closing() -> ApiError:
    return ApiError(503, "the server is shutting down", "shutting_down")
