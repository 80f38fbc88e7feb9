"""Faults to inject into a `Command`. The product has no hook for them: they wrap its code or audit its calls."""

import concurrent.futures
import errno
import multiprocessing
import os
import signal
import stat
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from kubetune_trainer.data.rows import Row
from kubetune_trainer.loop import TrainLoop
from kubetune_trainer.tasks.reference import Reference
from kubetune_trainer.tasks.sft import NextTokenLoss
from kubetune_trainer.training.checkpointer import AsyncCheckpointer
from kubetune_trainer.training.relora import BaseWeights
from kubetune_trainer.training.trainer import Trainer

_FILE_EVENTS = {"open", "os.chmod", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "shutil.rmtree"}


def power_cut():
    os.killpg(0, signal.SIGKILL)


def kill_this_process():
    os.kill(os.getpid(), signal.SIGKILL)


def terminate_this_process():
    os.kill(os.getpid(), signal.SIGTERM)


def terminate_the_command():
    _signal_the_command(signal.SIGTERM)


def press_ctrl_c():
    _signal_the_command(signal.SIGINT, os.killpg)


def _signal_the_command(number, send=os.kill):
    """In a training process, it returns once the command has passed the signal on."""
    if threading.current_thread() is not threading.main_thread():
        send(os.getpgid(0), number)
        terminate_this_process()
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    send(os.getpgid(0), number)
    if os.getpid() != os.getpgid(0):
        os.read(reader, 1)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@dataclass
class Together:
    faults: tuple

    def __call__(self):
        for fault in self.faults:
            fault()


def mount_like_smb():
    """No mode, time or link can be set, and no folder can be flushed."""

    def audit(event, _):
        if event in ("os.chmod", "os.chown", "os.utime", "os.link", "os.symlink"):
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))

    def fsync_files(descriptor, fsync=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        fsync(descriptor)

    sys.addaudithook(audit)
    os.fsync = fsync_files


@dataclass
class Refuse:
    """Fails each operation of this kind on a path for which `applies` holds."""

    event: str
    number: int
    applies: object = os.path.isabs

    def __call__(self):
        def audit(event, arguments):
            if event == self.event and self.applies(arguments[0]):
                raise OSError(self.number, os.strerror(self.number))

        sys.addaudithook(audit)


def save_at_once():
    start = AsyncCheckpointer.start

    def start_and_wait(checkpointer, *arguments):
        start(checkpointer, *arguments)
        concurrent.futures.wait([checkpointer._pending])

    AsyncCheckpointer.start = start_and_wait


@dataclass
class Hold:
    """Makes the file `flag`, and waits for the test to remove it."""

    flag: Path

    def __call__(self):
        self.flag.write_text(str(os.getpid()))
        while self.flag.exists():
            time.sleep(0.02)


@dataclass
class MidStep:
    """Acts on one rank, after the backward pass of a step and before its gradients are summed.

    Each checkpoint before that is complete, so that a test knows where the run resumes.
    """

    step: int
    action: object
    rank: int = 0

    def __call__(self):
        save_at_once()
        train_step = Trainer.train_step

        def watched(trainer, step, *arguments):
            if (step, trainer.world.rank) == (self.step, self.rank):
                all_reduce = trainer.strategy.all_reduce_gradients

                def act_first():
                    del trainer.strategy.all_reduce_gradients
                    self.action()
                    all_reduce()

                trainer.strategy.all_reduce_gradients = act_first
            return train_step(trainer, step, *arguments)

        Trainer.train_step = watched


@dataclass
class MidEvaluation:
    step: int
    action: object

    def __call__(self):
        evaluate = Trainer.evaluate

        def watched(trainer, step, *arguments):
            if step == self.step:
                self.action()
            return evaluate(trainer, step, *arguments)

        Trainer.evaluate = watched


@dataclass
class NanLoss:
    step: int
    rank: int

    def __call__(self):
        train_step = Trainer.train_step

        def watched(trainer, step, *arguments):
            if (step, trainer.world.rank) == (self.step, self.rank):
                backward = trainer.strategy.backward
                trainer.strategy.backward = lambda loss, scale: backward(loss * torch.nan, scale)
            return train_step(trainer, step, *arguments)

        Trainer.train_step = watched


@dataclass
class AtFileOperation:
    """Acts just before the `number`th operation under `folder` whose description contains `text`, counting from 1.

    Every such operation, by any process of the command, is described on a line of `journal`.
    """

    folder: Path
    number: int = 0
    action: object = None
    text: str = ""
    journal: Path | None = None

    def __call__(self):
        save_at_once()  # so that the operations come in one order
        count = multiprocessing.get_context("fork").Value("i", 0, lock=False)
        journal = self.journal.open("w", buffering=1) if self.journal else None

        def audit(event, arguments):
            if event not in _FILE_EVENTS:
                return
            description = f"{event} {arguments}"
            # A tree is removed by names that are relative to an open folder.
            inside = str(self.folder) in description or (event in ("os.remove", "os.rmdir") and arguments[1] != -1)
            if inside and self.text in description:
                count.value += 1
                if journal:
                    print(description, file=journal)
                if count.value == self.number:
                    self.action()

        sys.addaudithook(audit)


@dataclass
class KeepLogits:
    """Saves what the live model computes when the loop ends, through the very path that it trained on."""

    input_ids: list
    path: Path

    def __call__(self):
        run = TrainLoop.run

        def watched(loop, *arguments):
            complete, decoder = run(loop, *arguments), loop.trainer.runner
            decoder.set_training(False)
            with torch.no_grad():
                ids = np.array(self.input_ids)
                logits = loop.trainer.strategy.forward(
                    lambda: decoder.head.logits(decoder.hidden_states([Row(ids, ids)]))
                )
                torch.save(logits.cpu(), self.path)
            return complete

        TrainLoop.run = watched


@dataclass
class AroundMerges:
    """Writes the live model's loss on the first training rows, just before and just after each merge."""

    path: Path

    def __call__(self):
        run, merge = TrainLoop.run, BaseWeights.merge

        def watched_run(loop, *arguments):
            def loss():
                return loop.trainer.evaluate(0, loop.loader._rows.select(np.arange(4)), lambda: False).loss

            def watched_merge(*arguments):
                before, snapshot = loss(), merge(*arguments)
                with self.path.open("a") as file:
                    print([before, loss()], file=file)
                return snapshot

            BaseWeights.merge = watched_merge
            return run(loop, *arguments)

        TrainLoop.run = watched_run


@dataclass
class SmallDevice:
    """A forward pass of more tokens than this runs out of memory, after it has added to the gradients."""

    tokens: int

    def __call__(self):
        loss = NextTokenLoss.loss

        def limited(objective, runner, rows, weights):
            result = loss(objective, runner, rows, weights)
            if sum(row.length for row in rows) > self.tokens:
                if result[0].requires_grad:
                    result[0].backward()
                raise torch.OutOfMemoryError("CUDA out of memory")
            return result

        NextTokenLoss.loss = limited


@dataclass
class MidReference:
    """Acts when this many rows have had their reference log-probabilities taken."""

    rows: int
    action: object

    def __call__(self):
        note, noted = Reference.note, []

        def watched(reference, *arguments):
            noted.append(note(reference, *arguments))
            if len(noted) == self.rows:
                self.action()

        Reference.note = watched
