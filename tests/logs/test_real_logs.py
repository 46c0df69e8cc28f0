"""Real public logs, against answers that a separate script worked out."""

import json

import pytest

from tests.support.logs import report_on, run_report, saved, warned
from tests.support.programs import shared_data

CALCULATORS_LOG = "logs/dllogger/nemo_gpt3_175b_gpu_recipes.json"
FORMATS = {"hf_trainer_state": "trainer-state", "ms_swift": "ms-swift"}


def reference(name):
    return json.loads(shared_data(name).read_text())


def real(name, *flags):
    return report_on(shared_data(f"logs/{name}"), *flags)


def test_the_calculators_command_lines_print_the_same_digits():
    runs = reference("calculator_runs.json")["runs"]
    assert len(runs) == 12
    for run in runs:
        outcome = run_report("--file", shared_data(CALCULATORS_LOG), *run["args"].split())
        assert (outcome.status, outcome.stdout) == (0, run["stdout"]), run["name"]


def test_the_calculators_names_keep_their_figures():
    tables, log = reference("calculator_runs.json"), shared_data(CALCULATORS_LOG)
    for model, flops in tables["flops_per_sample"].items():
        assert report_on(log, "--model_type", model)["flops_per_sample"] == flops
    for device, peaks in tables["peak_tflops"].items():
        for precision, tflops in peaks.items():
            assert report_on(log, "--accelerator_type", device, "--precision", precision)["peak_tflops"] == tflops


def test_every_indexed_mean_and_median():
    checked = 0
    for entry in reference("logs/INDEX.json")["files"]:
        flags = ("--batch_size=2", "--seq_len=512", "--num_accelerators=1") if "a10" in entry["file"] else ()
        for mean in entry["expected"].get("means", []):
            if "range_inclusive" not in mean or mean["method"].endswith(("every record", "first record per step")):
                continue
            first, last = mean["range_inclusive"]
            report = real(entry["file"], "--start_step", first, "--end_step", last, *flags)
            assert report["format"] == FORMATS.get(entry["format"], entry["format"])
            assert report["step_seconds"] == pytest.approx(mean["mean_step_time_s"], rel=1e-6), entry["file"]
            if "median_s" in mean:
                assert report["median_step_seconds"] == pytest.approx(mean["median_s"], rel=1e-6), entry["file"]
            checked += 1
    assert checked == 23


def test_what_the_calculator_hides_in_its_own_example():
    report = report_on(shared_data(CALCULATORS_LOG), "--num_accelerators", 256, "--accelerator_type", "h100")
    assert report["peak_tflops"] == 989
    assert warned(report, "fp8", "bf16 peak", "--precision fp8")
    assert warned(report, "rolling mean of 5 steps")
    assert warned(report, "step 47 took 261 s")
    assert report["timestamp_step_seconds"] == pytest.approx(25.398887)
    assert (report["batch_size"], report["seq_len"]) == (2048, 2048)
    assert report["flops_per_sample"] == pytest.approx(2.2e15, rel=0.005)  # the calculator's, in two digits

    late = report_on(shared_data(CALCULATORS_LOG), "--start_step=40", "--acc=h100", "--precision=fp8")
    assert warned(late, "by the timestamps", "52.157 s")
    assert not warned(late, "bf16")


@pytest.mark.parametrize(
    ("name", "steps", "seconds"),
    [
        ("megatron/megatron_deepspeed_superbench.log", (2, 5), 75.045225),
        ("megatron/alcf_key_value_variant.log", (136004, 136009), 4.30505),
        ("maxtext/docs_v5p8_deepseek2.log", (2, 9), 5.633625),
        ("maxtext/maxtest_async_2ms_step.log", (3, 4), 11.68),
        ("nemo/aws_nemo1_tqdm_one_line.log", (2000, 2000), 1.9),
        ("hf_trainer_state/lora_final_with_runtime.json", (1, 240), 5.30801625),
    ],
)
def test_steady_steps_stand_in_for_default_ones_that_the_log_lacks(name, steps, seconds):
    report = real(name)
    assert (report["first_step"], report["last_step"]) == steps
    assert report["step_seconds"] == pytest.approx(seconds)
    assert f"{steps[1]}" in report["notes"][0]


def test_listed_steps_leave_validation_out_and_go_on_through_epochs():
    name = "dllogger/dle_resnet50.json"
    assert real(name, "--start_step=6", "--end_step=20")["step_seconds"] == pytest.approx(0.18975201)
    second_epoch = real(name, "--start_step=26", "--end_step=45")  # an epoch has 25 iterations
    assert second_epoch["step_seconds"] == pytest.approx(0.18969433)
    assert (second_epoch["restarts"], second_epoch["batch_size"]) == (0, 128)


def test_megatrons_arguments_need_not_be_typed():
    report = real("megatron/megatron_deepspeed_superbench.log")
    assert (report["batch_size"], report["seq_len"], report["devices"]) == (2048, 2048, 16)
    assert report["tokens_per_second"] == pytest.approx(55890.35)
    per_token = 6 * (32 * 12 * 4096**2 + 4096 * 50304) + 12 * 32 * 4096 * 2048
    assert report["flops_per_sample"] == per_token * 2048


def test_torchtitan_with_and_without_its_batch():
    report = real("torchtitan/a10_train100.log")
    assert report["step_seconds"] == pytest.approx(0.292095, rel=1e-5)
    assert report["tokens_per_second_per_device"] == pytest.approx(3507.988, rel=1e-6)

    flags = ("--model", shared_data("models/llama-3-8b.json"), "--seq_len=8192", "--acc=h100", "--num=32")
    one_step = real("torchtitan/aws_multi_rank_colour.log", *flags)
    assert (one_step["steps"], one_step["step_seconds"], one_step["tokens_per_second"]) == (1, None, 217120)
    assert one_step["mfu"] == pytest.approx(0.3973, abs=5e-5)


def test_maxtext_rates_are_total_work_over_total_time():
    docs = real("maxtext/docs_v5p8_deepseek2.log", "--start_step=9", "--acc=v5p")
    assert (round(docs["mfu"], 3), docs["devices"]) == (0.294, 4)
    with_2_ms = real("maxtext/maxtest_async_2ms_step.log", "--start_step=0")
    assert with_2_ms["tflops_per_device"] == pytest.approx(11.715 * 193.354 / 7.4318, rel=1e-3)
    padded = real("maxtext/dpo_qwen3_notebook.log")
    assert padded["devices"] is None
    assert [outlier["step"] for outlier in padded["outliers"]] == [500]
    assert padded["stalls"] == []


def test_a_real_restart_is_named():
    assert warned(real("nemo/nemo2_restart_repeats_steps.log"), "1 restart", "at step 10 after step 15")


def test_two_writers_clocks_stay_apart_whichever_writes_first(tmp_path):
    lines = shared_data("logs/ms_swift/v2_logging.jsonl").read_text().splitlines(keepends=True)
    lines[12:14] = lines[13], lines[12]
    report = report_on(saved(tmp_path, "".join(lines)))
    assert (report["step_seconds"], report["restarts"]) == (pytest.approx(1.963446, rel=1e-6), 0)


def test_a_checkpoints_state_has_no_training_time():
    outcome = run_report("--file", shared_data("logs/hf_trainer_state/checkpoint_no_train_timing.json"))
    assert (outcome.status, outcome.stdout, outcome.stderr.count("\n")) == (1, "", 1)
    assert "no training time" in outcome.stderr
