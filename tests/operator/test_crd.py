import runpy
from pathlib import Path

import pytest

from kubetune_api import crd
from kubetune_api.base import Section
from kubetune_api.errors import InputError
from kubetune_api.manifest import parse_job
from kubetune_api.spec.cluster import ClusterSpec
from tests.operator.manifests import ACCEPTED, EVERY_CLUSTER_FIELD, REFUSED, manifest

GENERATED = runpy.run_path(str(Path(__file__).parents[2] / "hack/generate.py"))["files"]()


def refusal(changes):
    with pytest.raises(InputError) as error:
        parse_job(manifest(**changes))
    return str(error.value)


def fields(schema, prefix):
    for name, field in schema.get("items", schema).get("properties", {}).items():
        yield f"{prefix}.{name}", field
        yield from fields(field, f"{prefix}.{name}")


@pytest.mark.parametrize("path", GENERATED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_generated_file_is_fresh(path):
    assert path.read_text(encoding="utf-8") == GENERATED[path], "run `make generate`"


@pytest.mark.parametrize("part", ["spec", "status"])
def test_every_field_is_explained(part):
    schema = crd.job_schema()["properties"][part]
    assert [name for name, field in fields(schema, part) if not field.get("description")] == []


@pytest.mark.parametrize("changes", ACCEPTED)
def test_accepted(changes):
    assert parse_job(manifest(**changes)).spec.model.given_name == manifest(**changes)["spec"]["model"]["name"]


@pytest.mark.parametrize(("changes", "field"), REFUSED, ids=[field for _, field in REFUSED])
def test_refused(changes, field):
    assert refusal(changes).startswith(field)


def test_the_refused_manifests_break_every_rule():
    """The API server meets the same manifests in tests/e2e, so every rule's CEL is tried there."""
    refusals = "\n".join(refusal(changes) for changes, _ in REFUSED)
    rules = [rule for section in Section.__subclasses__() for rule in section.rules]
    untried = [rule.message for rule in rules if f"{rule.field}: {rule.message}" not in refusals]
    assert rules
    assert untried == [], "add a manifest to REFUSED"


def test_the_full_example_has_every_cluster_field():
    assert set(EVERY_CLUSTER_FIELD) == {field.alias for field in ClusterSpec.model_fields.values()}
