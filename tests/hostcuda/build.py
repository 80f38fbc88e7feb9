"""Compiles device.cpp against the installed torch. `python -m tests.hostcuda.build` does so ahead of time."""

import fcntl
import hashlib
import subprocess
from importlib.util import find_spec
from pathlib import Path

_SOURCE = Path(__file__).with_name("device.cpp")
_CACHE = Path(__file__).parents[2] / "build/hostcuda"


def build():
    """The path of the shared library, which is compiled once for each source and each torch. It imports no torch."""
    torch = Path(find_spec("torch").origin).parent
    if not (torch / "lib/libtorch_cpu.so").exists() or (torch / "lib/libc10_cuda.so").exists():
        raise SystemExit("The simulated device needs torch's CPU build for Linux. On a GPU, run: pytest -m gpu --all")
    command = ["g++", "-std=c++20", "-O1", "-fPIC", "-shared", f"-I{torch}/include", str(_SOURCE)]
    command += [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
    inputs = repr([command, _SOURCE.read_text(), (torch / "version.py").read_text()])
    library = _CACHE / f"{hashlib.sha256(inputs.encode()).hexdigest()[:16]}.so"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with (_CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers all come here at once.
        if not library.exists():
            subprocess.run([*command, "-o", _CACHE / "partial"], check=True)
            (_CACHE / "partial").rename(library)
    return library


if __name__ == "__main__":
    build()
