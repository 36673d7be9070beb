"""The package works when it is installed outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_trains(origin, tmp_path):
    def run(*arguments):
        variables = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        done = subprocess.run(
            arguments, cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    pip, source = (sys.executable, "-m", "pip"), f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT)
        (source,) = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--target=site", source)
    assert run(sys.executable, "-c", "import fednpg; print(fednpg)").count(str(tmp_path)) == 1
    flags = ["--preset=paper", "--agents=2", "--steps=64", "--iterations=2"]
    assert "2, 0 skipped" in run("site/bin/fednpg", "train", "Swimmer-v4", *flags)
    assert "10 episodes" in run("site/bin/fednpg", "evaluate", "runs/Swimmer-v4-fednpg-admm-1")
    assert "quick:" in run("site/bin/fednpg", "reproduce", "--estimate", "--out=paper")
