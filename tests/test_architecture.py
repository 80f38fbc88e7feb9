"""The directions in which imports may go. docs/architecture.md draws them."""

import ast
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports(path):
    """Wherever in the file they stand."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def libraries(folder):
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    return {name.partition(".")[0] for path in paths for name in imports(path)} - sys.stdlib_module_names


def test_the_api_stands_on_pydantic_alone():
    assert libraries("api") == {"kubetune_api", "pydantic", "pydantic_core", "yaml"}


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("trainer", {"kubetune", "kubetune_operator", "kubernetes", "kopf", "click", "peft", "trl"}),
        ("operator", {"kubetune", "kubetune_trainer", "torch", "transformers", "datasets", "click"}),
        ("cli", {"torch", "transformers", "datasets", "kubernetes", "kopf"}),
    ],
)
def test_a_part_does_not_import_what_it_must_not_know(folder, forbidden):
    assert not libraries(folder) & forbidden


def test_nothing_below_the_loop_imports_it_or_what_starts_it():
    package = ROOT / "trainer/kubetune_trainer"
    order = ["launch", "workers", "session", "loop"]
    for path in package.rglob("*.py"):
        above = order[: order.index(path.stem)] if path.parent == package and path.stem in order else order
        assert not {name.split(".")[1] for name in imports(path) if name.startswith("kubetune_trainer.")} & {*above}, (
            path
        )


def test_the_loop_knows_no_task_adapter_or_strategy():
    loop = ROOT / "trainer/kubetune_trainer/loop.py"
    assert not [name for name in imports(loop) if re.search(r"\.(tasks|adapters|ddp|fsdp|zero)\b", name)]
    assert not re.search(r"spec\.(task|adapter|relora|runtime)|isinstance", loop.read_text())
