"""Runs passes: one at a time for each job, again when woken or when due, and again after an error."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from http import HTTPStatus

import aiohttp

from kubetune_operator.kube import ApiError
from kubetune_operator.metrics import Metrics
from kubetune_operator.resources import Object

log = logging.getLogger(__name__)

CONCURRENCY = 32
Reconcile = Callable[[str, str, list[Object]], Awaitable[float | None]]


@dataclass
class _Inbox:
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    departed: list[Object] = field(default_factory=list)


class WorkQueue:
    def __init__(self, reconcile: Reconcile, metrics: Metrics, first_retry_seconds: float = 0.25) -> None:
        self._reconcile, self._metrics, self._first_retry_seconds = reconcile, metrics, first_retry_seconds
        self._inboxes: dict[tuple[str, str], _Inbox] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(CONCURRENCY)

    def wake(self, namespace: str, name: str, departed: Object | None = None) -> None:
        """Have the job looked at soon. `departed` is the last state of one of its pods that has just gone."""
        if (namespace, name) not in self._inboxes:
            self._inboxes[namespace, name] = _Inbox()
            task = asyncio.create_task(self._serve(namespace, name))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        inbox = self._inboxes[namespace, name]
        inbox.departed += [departed] if departed else []
        inbox.woken.set()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, namespace: str, name: str) -> None:
        inbox, retry = self._inboxes[namespace, name], self._first_retry_seconds
        while True:
            try:
                delay, retry = await self._pass(namespace, name, inbox), self._first_retry_seconds
            except Exception as error:
                self._complain(namespace, name, error)
                delay, retry = retry, min(2 * retry, 30)
            if delay is None and not inbox.woken.is_set():
                del self._inboxes[namespace, name]
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(inbox.woken.wait(), delay)

    async def _pass(self, namespace: str, name: str, inbox: _Inbox) -> float | None:
        async with self._slots:
            inbox.woken.clear()
            departed = inbox.departed.copy()
            with self._metrics.duration.time():
                delay = await self._reconcile(namespace, name, departed)
            del inbox.departed[: len(departed)]
            return delay

    def _complain(self, namespace: str, name: str, error: Exception) -> None:
        if isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT:
            return  # the job was edited during the pass
        self._metrics.errors.inc()
        expected = isinstance(error, ApiError | aiohttp.ClientError | TimeoutError)
        log.error("%s/%s: trying again after %r", namespace, name, error, exc_info=None if expected else error)
