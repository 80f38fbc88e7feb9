import json
import re

import pytest
import yaml

from kubetune.operator import operator
from tests.operator.chart import CHART, EVERYTHING, rendered
from tests.support.tools import output_of


def flags(kinds):
    """What the operator makes of its container's arguments."""
    (container,) = kinds["Deployment"][0]["spec"]["template"]["spec"]["containers"]
    return operator.make_context("operator", list(container["args"])).params


def test_by_default_it_serves_every_namespace_and_needs_no_other_crd():
    kinds = rendered()
    own = {"CustomResourceDefinition", "Deployment", "Service", "ServiceAccount", "ClusterRole", "ClusterRoleBinding"}
    assert kinds.keys() == own
    assert flags(kinds)["namespaces"] == flags(kinds)["metrics_readers"] == set()


def test_with_namespaces_it_needs_nothing_of_the_cluster():
    values = {"operator": {"namespaces": ["a", "123"]}, "crd": {"install": False}, "rbac": {"aggregate": False}}
    kinds = rendered(values)
    assert kinds.keys() == {"Deployment", "Service", "ServiceAccount", "Role", "RoleBinding"}
    assert [role["metadata"]["namespace"] for role in kinds["Role"] + kinds["RoleBinding"]] == ["a", "123"] * 2
    assert flags(kinds)["namespaces"] == {"a", "123"}


def test_every_option():
    kinds = rendered(EVERYTHING)
    assert flags(kinds)["metrics_readers"] == {"system", "monitoring"}
    (ingress,) = kinds["NetworkPolicy"][0]["spec"]["ingress"]
    assert len(ingress["from"]) == 2
    for kind in ("ServiceMonitor", "PodMonitor", "PrometheusRule"):
        assert kinds[kind][0]["metadata"]["labels"]["release"] == "prometheus"
    assert kinds["PrometheusRule"][0]["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert json.loads(kinds["ConfigMap"][0]["data"]["kubetune.json"])["panels"]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"operator": {"namespace": "a"}}, "namespace"),
        ({"operator": {"namespaces": ["a,b"]}}, "namespaces"),
        ({"monitoring": {"alerts": "yes"}}, "alerts"),
    ],
)
def test_a_wrong_value_is_refused(values, named):
    with pytest.raises(AssertionError, match=rf"(?s)schema.*{named}"):
        rendered(values)


def test_the_values_of_the_first_release_still_render():
    """`helm upgrade --reuse-values` leaves out whatever the chart has gained since."""
    kinds = rendered({"operator": {"namespaces": None}, "rbac": None, "networkPolicy": None, "monitoring": None})
    assert len(kinds["ClusterRole"]) == 1


def test_each_alert_fires_when_it_should_and_not_before():
    cases = CHART.parents[1] / "tests/operator/alert_cases.yaml"
    assert "SUCCESS" in output_of("promtool", "test", "rules", cases)
    alerts = re.findall(r"alert: (\w+)", (CHART / "files/alerts.yaml").read_text())
    assert set(re.findall(r"alertname: (\w+)", cases.read_text())) == set(alerts)
