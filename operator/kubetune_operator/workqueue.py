"""Runs passes: one at a time for each job, again when woken or when due, and again after an error."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from http import HTTPStatus

import aiohttp

from kubetune_operator.kube import ApiError
from kubetune_operator.metrics import Metrics
from kubetune_operator.resources import Key, Object

log = logging.getLogger(__name__)

CONCURRENCY = 32
NUDGES_PER_SECOND = 10


@dataclass(frozen=True)
class News:
    """What has happened since a job's last pass."""

    woken: bool
    """Whether anything changed. If not, the pass is only due."""
    departed: list[Object]
    """The last state of each of its pods that has gone."""


Reconcile = Callable[[Key, News], Awaitable[float | None]]


@dataclass
class _Inbox:
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    departed: list[Object] = field(default_factory=list)


class WorkQueue:
    def __init__(self, reconcile: Reconcile, metrics: Metrics, first_retry_seconds: float = 0.25) -> None:
        self._reconcile, self._metrics, self._first_retry_seconds = reconcile, metrics, first_retry_seconds
        self._inboxes: dict[Key, _Inbox] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(CONCURRENCY)
        self._nudged: dict[Key, None] = {}
        self._last_arrival = -math.inf

    def wake(self, key: Key, departed: Object | None = None) -> None:
        """Have the job looked at soon. `departed` is the last state of one of its pods that has just gone."""
        if key not in self._inboxes:
            self._inboxes[key], self._last_arrival = _Inbox(), time.monotonic()
            self._spawn(self._serve(key))
        inbox = self._inboxes[key]
        inbox.departed += [departed] if departed else []
        inbox.woken.set()

    def nudge(self, key: Key) -> None:
        """Have the job looked at in its turn, for news that can only change the wording of its status.

        When many jobs arrive at once, this leaves the API server to start them, and makes one pass of several.
        """
        if not self._nudged:
            self._spawn(self._take_turns())
        self._nudged[key] = None

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _take_turns(self) -> None:
        while self._nudged:
            is_busy = self._slots.locked() or time.monotonic() < self._last_arrival + 1
            await asyncio.sleep(1 if is_busy else 1 / NUDGES_PER_SECOND)
            key = next(iter(self._nudged))
            del self._nudged[key]
            self.wake(key)

    async def _serve(self, key: Key) -> None:
        inbox, retry = self._inboxes[key], self._first_retry_seconds
        while True:
            try:
                delay, retry = await self._pass(key, inbox), self._first_retry_seconds
            except Exception as error:
                self._complain(key, error)
                delay, retry = retry, min(2 * retry, 30)
            if delay is None and not inbox.woken.is_set():
                del self._inboxes[key]
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(inbox.woken.wait(), delay)

    async def _pass(self, key: Key, inbox: _Inbox) -> float | None:
        async with self._slots:
            news = News(inbox.woken.is_set(), inbox.departed.copy())
            inbox.woken.clear()
            with self._metrics.duration.time():
                delay = await self._reconcile(key, news)
            del inbox.departed[: len(news.departed)]
            return delay

    def _complain(self, key: Key, error: Exception) -> None:
        if isinstance(error, ApiError) and error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
            return  # the job was edited or deleted during the pass
        self._metrics.errors.inc()
        expected = isinstance(error, ApiError | aiohttp.ClientError | TimeoutError)
        log.error("%s/%s: trying again after %r", *key, error, exc_info=None if expected else error)
