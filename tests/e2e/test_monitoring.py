import json

import pytest

from tests.e2e.cluster import eventually
from tests.e2e.prometheus import running_prometheus
from tests.operator.chart import CHART

pytestmark = pytest.mark.e2e


def dashboard_queries(variables):
    for panel in json.loads((CHART / "files/dashboard.json").read_text())["panels"]:
        for target in panel.get("targets", ()):
            expression = target["expr"]
            for name, value in variables.items():
                expression = expression.replace(f"${name}", value)
            yield expression


@pytest.mark.long
def test_prometheus_has_data_for_every_panel_after_an_eviction(backend, submit, operator, namespace, tmp_path):
    with running_prometheus(tmp_path, operator, namespace) as query:
        job = submit(
            f"watched-{backend}",
            data={"validationFraction": 0.02},
            relora={"every": 20},
            training={"warmupSteps": 5},
            evaluation={"every": 20},
            checkpoint={"every": 20},
            cluster={"backend": backend, "maxRestarts": 0},
        )
        job.until_past(0)
        eventually(lambda: query("kubetune_job_recovery_seconds_count"))
        namespace.evict(*job.pod_names())
        status = job.until(lambda s: s["attempt"] == 2 and s.get("checkpoint", {}).get("step") == s["progress"]["step"])
        assert status["restartsByReason"] == {"EvictionByEvictionAPI": 1}

        expressions = list(dashboard_queries({"namespace": namespace.name, "job": job.name, "__rate_interval": "1m"}))
        assert len(expressions) > 15
        job.until_past(status["progress"]["step"] + 20)
        for expression in expressions:
            print(expression)
            eventually(lambda q=expression: any(series["value"][1] != "NaN" for series in query(q)), 60)
        assert query("ALERTS{alertstate='firing'}") == []
        job.delete()
        eventually(lambda: query("kubetune_jobs") and not query(f"{{job_name='{job.name}', __name__=~'kubetune_.+'}}"))
