import json

import pytest

from tests.flops.model_t import COST, T
from tests.support.processes import cli


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(T))
    return path


def test_json_has_each_term(config):
    bill = json.loads(cli("flops", config, "--seq-len", 128, "--json").stdout)
    assert bill["terms"] == {
        "attention projections": 6 * 2 * 4 * 64 * 64,
        "MLP": 6 * 2 * 3 * 64 * 256,
        "output head": 6 * 64 * 1000,
        "attention scores": 6 * 2 * 4 * 32 * 128,
    }
    assert (bill["flops_per_token"], bill["flops_per_sample"], bill["parameters"]) == (COST, COST * 128, 259_392)


def test_text_from_a_folder(config):
    text = cli("flops", config.parent, "--seq-len", 128, "--attention", "causal").stdout
    assert "attention causal" in text
    assert ["total", "1,268,736", "100.0%"] in [line.split() for line in text.splitlines()]


@pytest.mark.parametrize(
    ("content", "length", "cause"),
    [
        ('{"model_type": "mamba\\u001b[2J"}', 8, "no FLOPs formula for the model type 'mamba\\x1b[2J'"),
        ("[1]", 8, "holds no JSON object"),
        ("", 8, "is not JSON"),
        ("{}", 0, "--seq-len: must be a whole number"),
    ],
)
def test_a_mistake_gets_one_line(config, content, length, cause):
    config.write_text(content)
    result = cli("flops", config, "--seq-len", length)
    assert result.returncode and not result.stdout
    assert cause in result.stderr and result.stderr.count("\n") == 1
