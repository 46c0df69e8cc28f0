"""Miscounts that people have reported of other tools, each with its right value."""

import pytest
from pytest import approx

MODEL_T_FLOPS = 1_367_040


def test_accumulation(make_meter, clock):
    meters = [make_meter(rank=rank, world_size=4) for rank in range(4)]
    for meter in meters:
        for _ in range(8):
            meter.add(tokens=2 * 1024, seq_len=1024)
    clock.steps(meters, 1, 2.0)
    scrape = clock.scrape()
    assert scrape.sum("tokens_per_second") == 32_768
    assert scrape.values("steps_total") == [1, 1, 1, 1]
    assert scrape.sum("samples_total") == 64


def test_tensor_parallel(make_meter, clock):
    clock.steps([make_meter(rank=rank, world_size=8, shared_by=4) for rank in range(8)], 5, 1.0, tokens=4096)
    scrape = clock.scrape()
    assert scrape.sum("tokens_per_second") == 8192
    assert scrape.sum("tokens_per_second") / scrape.sum("devices") == 1024
    assert set(scrape.values("steps_total")) == {5}


def test_context_parallel(make_meter, clock):
    meters = [make_meter(rank=rank, world_size=4, shared_by=2) for rank in range(4)]
    clock.steps(meters, 1, 1.0, tokens=8192, seq_len=8192)
    assert clock.scrape().sum("tokens_total") == 16_384
    assert clock.scrape().sum("samples_total") == 2


def test_spmd(make_meter, clock):
    meters = [make_meter(rank=rank, world_size=2, devices=4, shared_by=2, peak_tflops=100) for rank in range(2)]
    clock.steps(meters, 3, 1.0, tokens=8000)
    scrape = clock.scrape()
    assert scrape.sum("tokens_per_second") == 8000
    assert scrape.sum("tokens_per_second") / scrape.sum("devices") == 1000
    assert scrape.sum("peak_flops_per_second") == 800e12


def test_pipeline_parallel(make_meter, clock):
    meters = [make_meter(rank=rank, world_size=2, shared_by=2, flops_per_token=MODEL_T_FLOPS) for rank in range(2)]
    clock.steps(meters, 3, 1.0, tokens=1000, seq_len=128)
    assert clock.scrape().values("flops_per_second") == [683_520_000, 683_520_000]


def test_padding(make_meter, clock):
    clock.steps(make_meter(), 1, 1.0, tokens=4 * 512, seq_len=512, padding=0 + 256 + 384 + 384)
    assert clock.scrape().one("tokens_total") == 2048
    assert clock.scrape().one("padding_tokens_total") == 1024


def test_resume(make_meter, clock):
    start = {"start_step": 500, "start_tokens": 1_000_000, "start_flops": 6e9, "flops_per_token": 6000}
    clock.steps([make_meter(rank=rank, world_size=2, **start) for rank in range(2)], 10, 1.0, tokens=500)
    scrape = clock.scrape()
    assert scrape.sum("tokens_per_second") == 1000
    assert scrape.sum("tokens_total") == 10_000
    assert scrape.sum("progress_tokens") == 1_010_000
    assert scrape.sum("progress_flops") == 6.06e9
    assert scrape.values("global_step") == [510, 510]


def test_eval(make_meter, clock):
    meter = make_meter()
    clock.steps(meter, 5, 1.0, tokens=1000)
    with meter.pause("eval"):
        meter.add(tokens=2000)
        clock.steps(meter, 3, 1.0, tokens=1000)
    clock.steps(meter, 5, 1.0, tokens=1000)
    assert clock.scrape().one("tokens_total") == 10_000
    assert clock.scrape().one("steps_total") == 10


def test_checkpoint(make_meter, clock):
    meter = make_meter()
    clock.steps(meter, 5, 1.0, tokens=1000)
    with meter.pause("checkpoint"):
        clock.sleep(40)
    clock.steps(meter, 5, 1.0, tokens=1000)
    scrape = clock.scrape()
    assert scrape.one("tokens_per_second") == 1000
    assert scrape.one("phase_seconds_total", phase="checkpoint") == 40
    assert scrape.one("phase_seconds_total", phase="train") == 10


def test_stale_average(make_meter, clock):
    meter = make_meter()
    clock.steps(meter, 1000, 1.0, tokens=1000)
    clock.steps(meter, 40, 2.0, tokens=1000)
    assert clock.scrape().one("tokens_per_second") == 500
    assert meter.snapshot()["tokens_per_second"] == 500
    assert meter.snapshot()["tokens_per_second_avg"] == approx(1_040_000 / 1080)


def test_warm_up(make_meter, clock):
    clock.steps(make_meter(warmup_steps=11), 21, 1.0, tokens=1000)
    scrape = clock.scrape()
    assert (scrape.one("steady_steps_total"), scrape.one("steady_seconds_total")) == (10, 10)
    assert scrape.one("phase_seconds_total", phase="warmup") == 11
    assert scrape.one("steps_total") == 21


@pytest.mark.parametrize("measured", [False, True])
def test_mean_of_rates(make_meter, clock, measured):
    meter = make_meter()
    for seconds in (0.001, 1.999, 0.001, 1.999):
        clock.sleep(0 if measured else seconds)
        meter.step(tokens=1000, seconds=seconds if measured else None)
    assert clock.scrape().one("tokens_per_second") == approx(1000)


def test_impossible_mfu(make_meter, clock, caplog):
    clock.steps(make_meter(peak_tflops=989), 3, 1.0, flops=1200e12)
    assert clock.scrape().one("mfu_ratio") == approx(1.213, abs=0.0005)
    assert caplog.text.count("MFU of 1.213 is above 1") == 1


def test_a_moved_rank(make_meter, clock, monkeypatch, tmp_path):
    monkeypatch.setenv("STEPMETER_HOST", "old")
    first = make_meter()
    clock.steps(first, 3, 1.0, tokens=1000)
    first.close(failed=True)
    monkeypatch.setenv("STEPMETER_HOST", "new")
    clock.steps(make_meter(directory=tmp_path / "new"), 3, 1.0, tokens=1000)
    scrapes = [clock.scrape()]
    clock.path = tmp_path / "new"
    scrapes.append(clock.scrape(fresh=True))
    assert scrapes[0].states(host="old") == ["crashed"]
    assert sum(s.sum("tokens_per_second") for s in scrapes) / sum(s.sum("devices") for s in scrapes) == 1000


def test_mixed_ranks(make_meter, clock):
    meters = [make_meter(rank=0, world_size=2, peak_tflops=100), make_meter(rank=1, world_size=2)]
    clock.steps(meters, 3, 1.0, flops=40e12)
    scrape = clock.scrape()
    (rated,) = scrape.select("steady_peak_flops_total")
    assert scrape.one("steady_flops_total", rank=rated.labels["rank"]) / rated.value == 0.4
    assert scrape.values("mfu_ratio") == [0.4]


def test_restarts(make_meter, clock, folder):
    for _ in range(100):
        with make_meter() as meter:
            clock.steps(meter, 1, 1.0, tokens=10)
        clock.sleep(3)
    scrape = clock.scrape()
    assert scrape.values("tokens_total") == [1000]
    assert scrape.one("restarts_total") == 99
    assert scrape.one("phase_seconds_total", phase="down") == 99 * 3
    assert len(list(folder.iterdir())) == 2
