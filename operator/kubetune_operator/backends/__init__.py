"""The ways to run an attempt."""

from typing import Final

from kubetune_api.status import BackendName
from kubetune_operator.backends.base import Attempt, Backend
from kubetune_operator.backends.job import IndexedJob
from kubetune_operator.backends.pytorchjob import PyTorchJob

__all__ = ["BACKENDS", "Attempt", "Backend"]

BACKENDS: Final[dict[BackendName, Backend]] = {backend.name: backend for backend in (PyTorchJob(), IndexedJob())}
"""In the order in which `auto` prefers them."""
