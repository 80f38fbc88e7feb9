"""Prints the dependencies of some extras, so that an image can install them before it has the source."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = (line for extra in sys.argv[1:] for line in project["optional-dependencies"][extra])
print(*project["dependencies"], *extras, sep="\n")
