"""The metrics, the dashboard and the alerts, as promtool and a real Prometheus read them."""

import json
import math
import re
import subprocess
from collections.abc import Callable

import httpx
import pytest
from conftest import Cluster, Start, answers
from harness import ROOT, eventually, free_ports, salt

ALERTS = ROOT / "deploy/alerts.yaml"
DASHBOARD = ROOT / "deploy/grafana-dashboard.json"
VARIABLES = {"$namespace": ".*", "$model": ".*", "$__rate_interval": "5m"}


def scrape(url: str) -> str:
    return httpx.get(f"{url}/metrics", trust_env=False).raise_for_status().text


@pytest.fixture(scope="module")
def has_data(cluster: Cluster, start: Start, tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], bool]:
    """Asks a Prometheus that has scraped the cluster before and after some requests."""
    folder = tmp_path_factory.mktemp("prometheus")
    targets = [url.removeprefix("http://") for url in [cluster.url, *cluster.worker_urls]]
    job = {"job_name": "baton", "scrape_interval": "1s", "static_configs": [{"targets": targets}]}
    (folder / "config.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "scrape_configs": [job]}))
    address = f"127.0.0.1:{free_ports()[0]}"
    flags = [f"--config.file={folder}/config.yaml", f"--storage.tsdb.path={folder}", f"--web.listen-address={address}"]
    start("prometheus", *flags)
    eventually(lambda: answers(f"http://{address}/-/ready"), "Prometheus is up")
    prometheus = httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60)

    def has_data(query: str) -> bool:
        reply = prometheus.post("/api/v1/query", data={"query": query}).json()
        assert reply["status"] == "success", (query, reply)
        return any(math.isfinite(float(series["value"][1])) for series in reply["data"]["result"])

    eventually(lambda: has_data("sum(up) == 3"), "every target is scraped")
    for number in range(3):
        cluster.complete(f"{salt()} is a word that", f"load-{number}")
    done = 'sum(increase(baton_requests_total{outcome="done"}[5m])) >= 3'
    eventually(lambda: has_data(done) and has_data("increase(baton_worker_transfer_seconds_count[5m]) > 0"), "it shows")
    return has_data


def test_promtool_objects_only_to_the_colons_that_gateways_need(cluster: Cluster) -> None:
    gateway = ["cache_config_info", "kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"]
    for url, colons in [(cluster.url, gateway), *((url, []) for url in cluster.worker_urls)]:
        command = ["promtool", "check", "metrics"]
        check = subprocess.run(command, input=scrape(url), text=True, capture_output=True, check=False)
        assert check.stderr.splitlines() == [f"vllm:{name} metric names should not contain ':'" for name in colons]


def test_every_metric_is_documented(cluster: Cluster) -> None:
    manual = (ROOT / "docs/reference/metrics.md").read_text()
    names = re.findall(r"^# TYPE (\S+)", scrape(cluster.url) + scrape(cluster.worker_urls[0]), re.MULTILINE)
    assert names and [name for name in names if f"`{name}`" not in manual] == []


def test_every_dashboard_query_returns_data(has_data: Callable[[str], bool]) -> None:
    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = [target["expr"] for panel in panels if panel["type"] != "row" for target in panel["targets"]]
    queries = [re.sub(r"\$\w+", lambda variable: VARIABLES[variable[0]], query) for query in queries]
    assert queries and [query for query in queries if not has_data(query)] == []


def test_every_series_that_an_alert_names_has_data(has_data: Callable[[str], bool]) -> None:
    selectors = re.findall(r"\bbaton_\w+(?:\{.*?\})?", ALERTS.read_text())
    assert selectors and [selector for selector in selectors if not has_data(selector)] == []


def test_each_alert_fires_when_it_should() -> None:
    cases = ROOT / "tests/monitoring/alerts.test.yaml"
    subprocess.run(["promtool", "test", "rules", cases], check=True)
    tested = re.findall(r"- name: (\w+)", cases.read_text())
    assert tested == re.findall(r"- alert: (\w+)", ALERTS.read_text())
