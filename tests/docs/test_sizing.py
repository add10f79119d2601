"""The chart's defaults are those that the page of figures gives."""

import yaml

from support.charts import CHART
from support.paths import ROOT

FIGURES = (ROOT / "docs/figures.md").read_text()
VALUES = yaml.safe_load((CHART / "values.yaml").read_text())


def requests(service, form="{cpu}, {memory}"):
    return form.format_map(VALUES[service]["resources"]["requests"])


def test_the_controller_and_redis_are_sized_as_in_the_table():
    [row] = [line for line in FIGURES.splitlines() if "the chart's defaults |" in line]
    replicas = VALUES["controller"]["replicas"]
    assert row.split(" | ")[1:5] == [
        f"{replicas}, {replicas}",
        requests("controller"),
        requests("redis"),
        VALUES["redis"]["maxmemory"],
    ]


def test_the_agent_is_sized_as_it_says():
    assert requests("agent", "requests {cpu} of CPU and {memory} for an agent") in FIGURES
