"""The training tasks. Each name in `TaskName` has a module here that defines its `TASK`."""

from importlib import import_module
from typing import get_args

from kubetune_api.spec.tasks import TaskName
from kubetune_trainer.tasks.task import Task

TASKS: dict[TaskName, Task] = {name: import_module(f"{__name__}.{name}").TASK for name in get_args(TaskName)}
