import functools

import pytest

from tests.dashboards import history
from tests.dashboards.replay import RECEIVE_WRITES, recorded_names, replay, rules_behind
from tests.dashboards.viewer import FILES, viewer
from tests.support.prometheus import prometheus


@pytest.fixture(scope="session")
def grafana():
    with viewer() as opened:
        yield opened


@pytest.fixture(scope="session")
def show(grafana, tmp_path_factory):
    """Opens a dashboard on a real Prometheus that holds the known history."""
    used = recorded_names("".join(path.read_text() for path in FILES.values()))
    with prometheus(tmp_path_factory.mktemp("history"), {}, RECEIVE_WRITES) as server:
        replay(server, history.scrapes(history.processes()), rules_behind(used))
        yield functools.partial(grafana.open, server)
