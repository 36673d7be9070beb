"""The manual's recipes run with the real libraries, in a virtual environment of their own."""

import os
import re
import site
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[1] / "docs/recipes.md"
LIBRARIES = ["torch==2.13.0", "stable-baselines3", "optuna", "mlflow-skinny", "wandb"]
# Neither tracker may report to its maker.
OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}


@pytest.mark.slow
def test_the_recipes_run(tmp_path):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    (packages,) = venv.glob("lib/python*/site-packages")
    (packages / "ours.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    )
    subprocess.run([venv / "bin/pip", "install", "-q", "--no-compile", *LIBRARIES], check=True)

    recipes = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.M | re.S)
    command = [venv / "bin/python", "-c", "\n".join(recipes)]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | OFFLINE, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert len((tmp_path / "runs/falling/metrics.jsonl").read_text().splitlines()) == 5
    assert b"agent_return/0" in (tmp_path / "mlflow.db").read_bytes()
    assert list(tmp_path.glob("wandb/offline-run-*"))
