"""bitsandbytes, which only quantised bases and the 8-bit optimizer need."""

import logging
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any

from kubetune_api.errors import InputError


@cache
def bitsandbytes() -> Any:
    if not find_spec("bitsandbytes"):
        raise InputError("quantisation and adamw8bit need bitsandbytes. In the checkout: pip install '.[quantization]'")
    # On some CPUs its import asks the Hub for an inference kernel, unless it finds no `kernels` package.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    try:
        import bitsandbytes
    finally:
        del modules["kernels"]
        if kernels:
            modules["kernels"] = kernels
    return bitsandbytes
