import dataclasses
import inspect
import json
import time

import pytest
import torch
from olmo_core.data import NumpyPaddedFSLDatasetConfig
from olmo_core.eval import LMEvaluator
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import (
    BatchSizeSchedulerCallback,
    Callback,
    CheckpointerCallback,
    EvaluatorCallback,
    SequenceLengthSchedulerCallback,
)
from olmo_core.train.common import StepSkipRange

from stepmeter import Meter
from stepmeter.integrations.olmo_core import StepmeterCallback
from tests.integrations.olmo_core_ranks import BATCH_TOKENS, LENGTH, SLOW_STEPS, side_by_side, trainer, write_corpus
from tests.integrations.workload import DELAY_SECONDS, assert_slow_rank_shows, delay, launch, slow_down
from tests.support.processes import scrape


@pytest.fixture(autouse=True)
def corpus(tmp_path):
    write_corpus(tmp_path)


def assert_agree(averages):
    """The time of the nine steady steps differs only by the moment between the two callbacks; the work not at all."""
    assert 9 / averages["ours"][0] == pytest.approx(9 / averages["theirs"][0], abs=averages["slack_seconds"])
    ours, theirs = ([rate / rates[0] for rate in rates] for rates in (averages["ours"], averages["theirs"]))
    assert ours == pytest.approx(theirs, rel=1e-9)


def test_the_averages_are_those_of_the_speed_monitor(tmp_path, folder):
    assert_agree(side_by_side(tmp_path, "one"))
    seen = scrape(folder)
    assert (seen.one("steps_total"), seen.one("tokens_total")) == (10, 10 * BATCH_TOKENS)  # without the dry run
    assert (seen.info()["flops_source"], seen.states()) == ("olmo-core", ["finished"])


def test_evals_saves_and_fetches_are_each_in_their_place(tmp_path, folder):
    held_out = [{"input_ids": torch.full((1, LENGTH), 5), "metadata": [{"label": "text"}]}]
    callbacks = {
        "stepmeter": StepmeterCallback(warmup_steps=1),
        "checkpointer": CheckpointerCallback(save_interval=2, save_async=False, pre_train_checkpoint=False),
        "eval": EvaluatorCallback([LMEvaluator(name="lm", batches=held_out, labels=["text"])], eval_interval=2),
    }
    job = trainer(tmp_path, callbacks, steps=5, no_checkpoints=False)
    slow_down(job.train_module.model.embeddings, "forward")
    job.train_module.model.register_state_dict_pre_hook(lambda *_: delay())
    collator = job.data_loader.collator
    job.data_loader.collator = lambda rows: delay() or collator(rows)
    began = time.monotonic()
    job.fit()
    wall = time.monotonic() - began
    seen = scrape(folder)
    assert seen.one("tokens_total") == 5 * BATCH_TOKENS
    evals, saves = (seen.one("phase_seconds_total", phase=phase) for phase in ("eval", "checkpoint"))
    assert evals >= 2 * DELAY_SECONDS
    assert saves >= 3 * DELAY_SECONDS  # the last is after the last step
    steady, forward = seen.one("steady_seconds_total"), 4 * 2 * DELAY_SECONDS
    assert forward <= seen.one("part_seconds_total", part="forward") <= steady <= wall - evals - saves
    assert 4 * DELAY_SECONDS <= seen.one("data_wait_seconds_total") <= steady - forward


def test_padding_is_told_by_its_token(tmp_path, folder):
    trainer(tmp_path, {"stepmeter": StepmeterCallback()}, dataset=NumpyPaddedFSLDatasetConfig).fit()
    assert scrape(folder).one("padding_tokens_total") == 4 * BATCH_TOKENS * (LENGTH - 8) / LENGTH


def test_a_batch_is_counted_after_a_length_schedule_has_cut_it(tmp_path, folder):
    schedule = SequenceLengthSchedulerCallback(min_sequence_length=8, warmup_steps=4, truncate=True, keep_multiple_of=8)
    job, fed = trainer(tmp_path, {"stepmeter": StepmeterCallback(), "lengths": schedule}), []
    job.train_module.model.embeddings.register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    job.fit()
    assert scrape(folder).one("tokens_total") == sum(fed) - BATCH_TOKENS < 4 * BATCH_TOKENS  # less the dry run


def test_a_new_batch_size_starts_the_averages_anew(tmp_path):
    ours = StepmeterCallback(warmup_steps=1)
    sizes = BatchSizeSchedulerCallback([BATCH_TOKENS, 2 * BATCH_TOKENS], [Duration.steps(0), Duration.steps(2)])
    trainer(tmp_path, {"stepmeter": ours, "sizes": sizes}, steps=5).fit()
    snapshot = ours.meter.snapshot()
    assert snapshot["tokens_per_second_avg"] / snapshot["steps_per_second_avg"] == pytest.approx(2 * BATCH_TOKENS)


def test_a_skipped_step_is_no_work(tmp_path, folder):
    trainer(tmp_path, {"stepmeter": StepmeterCallback()}, steps_to_skip=[StepSkipRange(2, 3)]).fit()
    seen = scrape(folder)
    assert (seen.one("steps_total"), seen.one("tokens_total")) == (3, 3 * BATCH_TOKENS)


def test_a_resume_goes_on_from_the_checkpoint(tmp_path, folder):
    trainer(tmp_path, {}, steps=3, no_checkpoints=False).fit()
    callback = StepmeterCallback()
    job = trainer(tmp_path, {"stepmeter": callback}, steps=5, no_checkpoints=False)
    job.fit()
    snapshot = callback.meter.snapshot()
    assert (snapshot["global_step"], snapshot["progress_tokens"]) == (5, 5 * BATCH_TOKENS)
    assert snapshot["progress_flops"] == pytest.approx(job.global_train_petaflops * 1e15)
    assert scrape(folder).one("tokens_total") == 2 * BATCH_TOKENS


def test_a_failure_ends_the_rank(tmp_path, folder):
    class Fails(Callback):
        def post_step(self):
            raise MemoryError

    job = trainer(tmp_path, {"stepmeter": StepmeterCallback(flops_per_token=7), "fails": Fails()})
    with pytest.raises(MemoryError):
        job.fit()
    seen = scrape(folder)
    assert (seen.states(), seen.one("flops_total")) == (["crashed"], 7 * BATCH_TOKENS)
    assert "save_checkpoint" not in vars(job)


def test_it_is_part_of_a_config_like_any_callback():
    config = TrainerConfig(save_folder="saves").with_callback("stepmeter", StepmeterCallback(run="a"))
    config = config.merge(["callbacks.stepmeter.warmup_steps=5"])
    saved = TrainerConfig.from_dict(json.loads(json.dumps(config.as_config_dict())))
    assert saved.callbacks["stepmeter"] == StepmeterCallback(run="a", warmup_steps=5)
    with pytest.raises(ValueError, match="attention"):
        StepmeterCallback(attention="some")


def test_it_has_every_argument_of_the_meter():
    assert {field.name for field in dataclasses.fields(StepmeterCallback)} == set(inspect.signature(Meter).parameters)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return launch("olmo_core_ranks", 2, tmp_path_factory.mktemp("olmo_core"))


@pytest.mark.parametrize("run", ["sharded", "tensor"])
def test_two_ranks_agree_with_the_speed_monitor_and_sum_to_the_job(two_ranks, run):
    seen, ranks = two_ranks
    assert seen.values("tokens_total", run=run) == [10 * BATCH_TOKENS / 2] * 2
    for rank in ranks:
        assert_agree(rank["averages"][run])


def test_weights_and_collectives_are_the_same_without_the_callback(two_ranks):
    for rank in two_ranks[1]:
        assert rank["metered"] == rank["bare"]
        assert rank["bare"][1] > 0


def test_the_slow_rank_shows_in_its_part(two_ranks):
    assert_slow_rank_shows(two_ranks[0], "slow", "forward", SLOW_STEPS)
