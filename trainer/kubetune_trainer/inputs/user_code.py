"""Loads a function that a manifest names as FILE.py:FUNCTION, and reports its failures as bad input."""

import hashlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_trainer.inputs.locations import OBJECT_STORES, locate, matches

_MOST_CHARACTERS = 400


@dataclass(frozen=True)
class UserFunction:
    field: str
    file: str
    name: str
    digest: str
    """Of its file's content."""
    function: Callable[..., Any]
    module: str

    def __call__(self, where: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Call it for the row at `where`, such as `train.jsonl, line 3`."""
        with _reporting_failure(f"{where}: {self.field}", self.file, self.module):
            return self.function(*arguments, **keywords)

    def require_keywords(self, *names: str) -> None:
        """Refuse a function that cannot be called with these arguments, before any row needs it."""
        try:
            inspect.signature(self.function).bind(**dict.fromkeys(names))
        except TypeError as error:
            form = f"def {self.name}({', '.join(names)})"
            raise InputError(f"{self.field}: {self.file}: {error}. It is called for one row, as {form}") from None
        except ValueError:  # A built-in function may have no signature.
            return

    def wrong_result(self, where: str, result: object, expected: str) -> InputError:
        """Build the error for a result that is not the `expected` kind of thing."""
        return InputError(f"{where}: {self.field}: {self.file}:{self.name} returned {result!r:.80}, not {expected}")


def load_function(manifest: Manifest, field: str, function: str) -> UserFunction:
    """Run the file, once in each process, and return its function."""
    file, _, name = function.rpartition(":")
    if file.startswith(OBJECT_STORES) and not matches(manifest, file):
        raise InputError(f"{field}: there is no object {file}")
    try:
        with locate(manifest, file).open() as stored:
            code = stored.read()
    except InputError as error:
        raise InputError(f"{field}: {error}") from None
    digest = hashlib.sha256(code).hexdigest()
    module = _module(field, file, code, file if file.startswith(OBJECT_STORES) else str(manifest.locate(file)))
    if not callable(found := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f"{field}: {file} has no function {name}. It defines {', '.join(own) or 'none'}")
    return UserFunction(field, file, name, digest, found, module.__name__)


def _module(field: str, file: str, code: bytes, path: str) -> ModuleType:
    name = f"kubetune_user_{hashlib.sha256(path.encode() + code).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)  # dataclasses and pickle look a class's module up there
        module.__file__ = path
        try:
            with _reporting_failure(field, file, name):
                exec(compile(code, path, "exec", dont_inherit=True), vars(module))
        except InputError:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def _reporting_failure(context: str, file: str, module: str) -> Iterator[None]:
    """Name the file's last line that ran. What the code prints goes to the log, so that JSON output stays JSON."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_globals.get("__name__") == module]
        message = str(error)
        if isinstance(error, SyntaxError) and not lines:
            lines, message = [error.lineno or 1], error.msg
        place = f"{file}, line {lines[-1]}" if lines else file
        kind = "" if isinstance(error, InputError) else type(error).__name__
        raise InputError(": ".join(filter(None, [context, place, kind, message[:_MOST_CHARACTERS]]))) from None
