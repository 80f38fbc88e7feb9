"""Runs the real command line in a real process of its own."""

import multiprocessing
import os
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preloaded"])
_PATIENCE_SECONDS = 300


class Command:
    """`fault` is called in the new process before the command starts; the command's own processes inherit it."""

    def __init__(self, *arguments, fault=None, env=None, cwd=None, gpu=False):
        self._folder = tempfile.TemporaryDirectory()
        for name in ("out", "err"):
            Path(self._folder.name, name).touch()
        env = ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""}) | (env or {})
        self._process = _CONTEXT.Process(
            target=_main, args=(list(map(str, arguments)), self._folder.name, fault, env, cwd)
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def out(self):
        return Path(self._folder.name, "out").read_text()

    @property
    def err(self):
        return Path(self._folder.name, "err").read_text()

    @property
    def code(self):
        return self._process.exitcode

    def wait(self):
        self._process.join(_PATIENCE_SECONDS)
        if self.code is None:
            self.kill()
            raise TimeoutError(self.err)
        return self

    def expect(self, code):
        assert self.wait().code == code, f"exit status {self.code}\n{self.err}"
        assert code == 1 or "Traceback" not in self.err, self.err
        return self

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.join()


def call(function, **options):
    """Call a function in a process like a command's, and fail if it raises."""
    Command("--version", fault=function, **options).expect(0)


def eventually(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def _main(arguments, folder, fault, env, cwd):
    from kubetune.main import main

    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts a background job with it ignored.
    os.environ |= env
    os.chdir(cwd or folder)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_APPEND), descriptor)
    if fault:
        fault()
    main(arguments, prog_name="kubetune")
