"""A real Prometheus on loopback, which finds and scrapes the cluster's pods through `kubectl proxy`."""

import json
import re
import socket
import subprocess
import urllib.parse
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

from tests.operator.chart import CHART, EVERYTHING, rendered
from tests.support.tools import require

_META = "__meta_kubernetes"


def _scrape_config(monitor, proxy, namespace):
    """What the Prometheus Operator makes of a ServiceMonitor or a PodMonitor, with a detour through the proxy."""
    spec, of_pods = monitor["spec"], monitor["kind"] == "PodMonitor"
    (endpoint,) = spec["podMetricsEndpoints" if of_pods else "endpoints"]
    wanted = {f"{_META}_{'pod_container' if of_pods else 'endpoint'}_port_name": endpoint["port"]}
    for label, value in spec["selector"]["matchLabels"].items():
        wanted[f"{_META}_{'pod' if of_pods else 'service'}_label_{re.sub('[^a-z]', '_', label)}"] = value
    rules = [{"action": "keep", "source_labels": [label], "regex": value} for label, value in wanted.items()]
    for rule in endpoint.get("relabelings", ()):
        rules.append({re.sub("(?=[A-Z])", "_", key).lower(): value for key, value in rule.items()})
    rules += [
        {
            "source_labels": [f"{_META}_pod_name", f"{_META}_pod_container_port_number"],
            "regex": "(.*);(.*)",
            "replacement": f"/api/v1/namespaces/{namespace}/pods/$1:$2/proxy/metrics",
            "target_label": "__metrics_path__",
        },
        {"source_labels": ["__address__"], "target_label": "instance"},
        {"target_label": "__address__", "replacement": proxy},
    ]
    discovery = {"role": "pod" if of_pods else "endpoints", "namespaces": {"names": [namespace]}}
    discovery["api_server"] = f"http://{proxy}"
    return {"job_name": monitor["kind"], "kubernetes_sd_configs": [discovery], "relabel_configs": rules}


@contextmanager
def running_prometheus(folder, operator, job_namespace):
    """Yields a function that gives the series of a query, or none while Prometheus starts."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def query(expression):
        assert server.poll() is None, "Prometheus has ended"
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with suppress(OSError), urllib.request.urlopen(url, timeout=30) as answer:
            return json.load(answer)["data"]["result"]
        return []

    with ExitStack() as stack:

        def start(*command, **options):
            process = stack.enter_context(subprocess.Popen(command, **options))
            stack.callback(process.kill)
            return process

        proxy = start("kubectl", "proxy", "--port=0", stdout=subprocess.PIPE, text=True).stdout.readline().split()[-1]
        kinds = rendered(EVERYTHING, operator.release)
        namespaces = {"ServiceMonitor": operator.namespace.name, "PodMonitor": job_namespace.name}
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(CHART / "files/alerts.yaml")],
            "scrape_configs": [_scrape_config(kinds[kind][0], proxy, name) for kind, name in namespaces.items()],
        }
        (folder / "prometheus.yaml").write_text(json.dumps(config))
        options = {"config.file": folder / "prometheus.yaml", "storage.tsdb.path": folder / "data"}
        options |= {"web.listen-address": address, "log.level": "warn"}
        server = start(require("prometheus"), *(f"--{name}={value}" for name, value in options.items()))
        yield query
