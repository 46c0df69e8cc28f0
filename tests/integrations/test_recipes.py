"""Runs each script of docs/recipes.md, by the command in its first line."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.support.processes import scrape, torchrun
from tests.support.programs import ROOT

SCRIPTS = re.findall(r"```python\n(# (.*? (\w+\.py))\n(?s:.*?))```", (ROOT / "docs" / "recipes.md").read_text())
# steps, the job's tokens, its padding, its devices, FLOPs per token
EXPECTED = {
    "plain.py": (6, 24 * 128, 24 * 32, 1, 1_367_040),
    "accelerated.py": (4, 56 * 128, 0, 2, 384_000),
    "sharded.py": (4, 2 * 4 * 2 * 128, 0, 4, 1_634_304),
    "spmd.py": (6, 6 * 8 * 128, 0, 4, 384_000),
}


def test_every_recipe_is_run():
    assert [name for _, _, name in SCRIPTS] == list(EXPECTED)


@pytest.mark.parametrize(("text", "command", "name"), SCRIPTS, ids=[name for _, _, name in SCRIPTS])
def test_a_recipe_exports_the_jobs_figures(tmp_path, folder, text, command, name):
    (tmp_path / name).write_text(text)
    words, variables = shlex.split(command), {}
    while "=" in words[0]:
        variables.update([words.pop(0).split("=", 1)])
    program = torchrun(words[1].removeprefix("--nproc-per-node=")) if words[0] == "torchrun" else [sys.executable]
    done = subprocess.run([*program, name], cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "stepmeter:" not in done.stderr

    steps, tokens, padding, devices, flops_per_token = EXPECTED[name]
    seen = scrape(folder)
    assert (set(seen.values("steps_total")), set(seen.states())) == ({steps}, {"finished"})
    assert (seen.sum("tokens_total"), seen.sum("padding_tokens_total")) == (tokens, padding)
    assert seen.sum("flops_total") == tokens * flops_per_token
    seconds = seen.values("steady_seconds_total")
    assert seen.sum("steady_peak_flops_total") == pytest.approx(devices * 1e12 * sum(seconds) / len(seconds))
