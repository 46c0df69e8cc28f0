"""The package as users get it: installed outside the checkout, running the main job."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.processes import scrape
from tests.support.programs import ROOT


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the working tree, so that what is not committed yet is tested too."""
    path = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, path / name)
    git = ["git", "-C", path, "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "tree"]):
        call(*git, *words)
    return path


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_demo(source, repository, tmp_path, folder):
    requirement = f"git+file://{repository}"
    if source == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository)  # by way of the sdist
        (requirement,) = tmp_path.glob("*.whl")
    # The new environment borrows this one's libraries, to spare a second torch. That path's .pth files are not read.
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    (packages,) = (tmp_path / "env").glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, environment = tmp_path / "env/bin/python", os.environ | {"PYTHONPATH": ""}
    call(python, "-m", "pip", "install", "-q", "--ignore-installed", "--no-deps", "--no-build-isolation", requirement)

    found = call(python, "-c", "import stepmeter; print(stepmeter.__file__)", cwd=tmp_path, env=environment)
    assert found.startswith(str(packages))
    assert (packages / "stepmeter/py.typed").exists() and list(packages.glob("stepmeter-*/licenses/LICENSE"))
    demo = [tmp_path / "env/bin/stepmeter", "demo", "--steps=4", "--web.listen-address=127.0.0.1:0"]
    assert "average MFU" in call(*demo, cwd=tmp_path, env=environment)
    assert scrape(folder).sum("tokens_total") == 4 * 2 * 8 * 128
