"""What successive pushes hold, on a clock that the test moves."""

import pytest
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.resources import Resource

from stepmeter import Meter
from stepmeter.sidecar.otlp import points
from tests.sidecar.otlp.receivers import ENDED, Push
from tests.support.clock import EPOCH, Clock

PAST_RETENTION_SECONDS = 601


@pytest.fixture
def clock(monkeypatch, folder):
    return Clock(monkeypatch, folder)


@pytest.fixture
def push(clock):
    source = points.Points(Resource({}))

    def next_push(arrives=True):
        (request,) = source.requests(clock.folder.census())
        if arrives:
            source.arrived()
        return Push(points.flag_ends(encode_metrics(request)), {})

    return next_push


def train(clock, steps, **arguments):
    with Meter(warmup_steps=0, **{"run": "r", **arguments}) as meter:
        clock.steps(meter, steps, 1, tokens=10)


def test_with_steps_slower_than_the_pushes_the_rate_is_in_every_push(clock, push):
    rates = []
    with Meter(warmup_steps=0) as meter:
        clock.steps(meter, 1, 90, tokens=9000)
        for seconds in range(30, 600, 30):
            clock.sleep(30)
            if seconds % 90 == 0:
                meter.step(tokens=9000)
            rates += push().values("tokens_per_second")
    assert rates == [100] * 19


def test_a_series_that_goes_is_ended_once(clock, push):
    with Meter(warmup_steps=0) as meter:
        clock.steps(meter, 3, 1, tokens=10)
        assert push().values("devices") == [1]
    ended, later = push(), push()
    assert (ended.values("devices"), ended.values("tokens_per_second")) == ([ENDED], [ENDED])
    assert (later.values("devices"), later.values("tokens_total")) == ([], [30])
    clock.sleep(PAST_RETENTION_SECONDS)
    assert push().values("tokens_total") == [ENDED]
    assert {name for name, _ in push().series()} == {"stepmeter_build_info", "stepmeter_skipped_files"}


def test_an_end_that_does_not_arrive_is_sent_again(clock, push):
    with Meter():
        push()
    assert [push(arrives).values("devices") for arrives in (False, False, True, True)] == [[ENDED]] * 3 + [[]]


def test_a_run_that_comes_and_goes_in_an_outage_still_delivers_its_totals(clock, push):
    train(clock, 3)
    push(arrives=False)
    clock.sleep(PAST_RETENTION_SECONDS)
    push(arrives=False)
    back = push()
    assert back.values("tokens_total") == [30]
    assert back.values("state", state="finished") == [ENDED]
    assert push().values("tokens_total") == [ENDED]


def test_an_endless_outage_keeps_only_the_newest_of_what_is_gone(clock, push, monkeypatch):
    monkeypatch.setattr(points, "MAX_GONE_SERIES", 200)
    sizes = []
    for number in range(20):
        train(clock, 1, run=f"run-{number}")
        sizes.append(len(push(arrives=False).series()))
        clock.sleep(PAST_RETENTION_SECONDS)
    assert len(set(sizes[10:])) == 1
    back = push()
    assert (back.values("tokens_total", run="run-0"), back.values("tokens_total", run="run-18")) == ([], [10])


def test_a_counters_start_moves_only_when_it_is_reset(clock, push, folder):
    train(clock, 3)
    assert push().start("tokens_total") == EPOCH
    train(clock, 2)
    carried_on = push()
    assert (carried_on.values("tokens_total"), carried_on.start("tokens_total")) == ([50], EPOCH)
    for path in folder.iterdir():
        path.unlink()
    train(clock, 9)
    anew = push()
    assert (anew.values("tokens_total"), anew.start("tokens_total")) == ([90], EPOCH + 5)
