"""The manual's examples run as they are written, and its generated page and links are current."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from deployments import free_port
from federations import Federation
from toys import Target

import fednpg
from fednpg.aggregation import pipeline
from fednpg.federation import messages

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """But for those of a console, which install packages, and those of plain text."""
    found = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    return [it for it in found if it[0] not in ("console", "text")]


def run(language, code, folder):
    """A block that starts with a file's name in a comment is that file."""
    if named := re.match(r"# (\S+\.\w+)\n", code):
        (folder / named[1]).write_text(code)
        return ""
    program = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}[language]
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        [*program, code], cwd=folder, env=variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def together(lines):
    started = "".join(f"timeout 200 {line} & ids+=($!)\n" for line in lines)
    return started + 'for id in "${ids[@]}"; do wait "$id"; done\n'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "product"),
    [
        ("docs/guide.md", "runs/carts/policy.safetensors"),
        ("docs/safety.md", "runs/tank/policy.safetensors"),
        ("docs/studies.md", "report/index.html"),
        ("docs/privacy.md", "runs/private/privacy.json"),
        ("docs/robustness.md", "runs/robust/policy.safetensors"),
        ("docs/extending.md", "runs/plain/policy.safetensors"),
        ("docs/pettingzoo.md", "pursuer.onnx"),
        ("docs/replay.md", "runs/replay/policy.safetensors"),
    ],
)
def test_a_page_runs_from_top_to_bottom(page, product, tmp_path):
    for language, code in blocks(page):
        run(language, code, tmp_path)
    assert (tmp_path / product).exists()


@pytest.mark.slow
def test_the_deployment_guide_runs_on_four_terminals(tmp_path):
    certify, terminals, *others = (
        code for kind, code in blocks("docs/deployment.md") if kind == "sh"
    )
    lines = terminals.replace("7070", str(free_port())).splitlines()
    assert run("sh", certify + together(lines) + "".join(others), tmp_path).count("Counts") == 3
    assert len((tmp_path / "runs/sites/metrics.jsonl").read_text().splitlines()) == 10
    assert (tmp_path / "runs/north/policy.safetensors").exists()


@pytest.mark.slow
def test_the_tutorial_runs_from_top_to_bottom(tmp_path):
    for language, code in blocks("docs/tutorial.md"):
        lines = code.replace("7070", str(free_port())).splitlines()
        output = run(language, together(lines) if "serve " in code else code, tmp_path)
    assert "10 episodes" in output


def test_the_architectures_own_stage_bounds_the_gradients(monkeypatch):
    ((_, code), (_, trial)), names, stages = blocks("docs/architecture.md"), {}, pipeline.stages
    exec(code, names)
    monkeypatch.setattr(pipeline, "stages", lambda *it: [names["BoundNorms"](), *stages(*it)])
    exec(trial, {})
    federation = Federation(lambda: Target(scale=1e4), standardise=False, critic="own", bits=32)
    federation.iterate(1)
    sent = [messages.unpack(replies[0]) for _, replies in federation.traffic]
    [term] = [it.payload for it in sent if isinstance(it, messages.Contribution)]
    assert np.linalg.norm(np.frombuffer(term, "<f4")[:-1]) == pytest.approx(1000)


@pytest.mark.slow
def test_the_program_with_its_own_loop_runs_as_it_says_and_improves(tmp_path):
    source = shutil.copy(ROOT / "examples/own_loop.py", tmp_path)
    text = Path(source).read_text().replace("7070", str(free_port()))
    certify, *terminals = re.findall(r"^(?:fednpg|python) .*", text, re.M)
    output = run("sh", f"{certify}\n{together(terminals)}", tmp_path)
    pairs = re.findall(r"error: ([\d.]+) at first, ([\d.]+) at last", output)
    assert [float(after) < float(before) / 2 for before, after in pairs] == [True] * 3


@pytest.mark.slow
def test_the_plant_starts_as_well_as_its_rule_and_ends_better(tmp_path):
    source = shutil.copy(ROOT / "examples/from_a_rule.py", tmp_path)
    text = Path(source).read_text().replace("7070", str(free_port()))
    certify, *terminals = re.findall(r"^(?:fednpg|python) .*", text, re.M)
    output = run("sh", f"{certify}\n{together(terminals)}", tmp_path)
    errors = re.findall(r"([\d.]+) by the rule, ([\d.]+) at first, ([\d.]+) at last", output)
    assert len(errors) == 3
    for rule, first, last in (map(float, it) for it in errors):
        assert first < 1.4 * rule, errors
        assert last < 0.6 * rule, errors


@pytest.mark.slow
def test_the_example_improves_under_every_gravity(tmp_path):
    output = run("python", (ROOT / "examples/differing_dynamics.py").read_text(), tmp_path)
    pairs = re.findall(r"(-?\d+) at first, and +(-?\d+) at last", output)
    assert [int(after) > int(before) + 300 for before, after in pairs] == [True] * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["momentum", "fedavg", "fedsvrpg", "residual", "gymnax_task", "mjx_task"]
)
def test_an_examples_commands_run(name, tmp_path):
    text = (ROOT / f"examples/{name}.py").read_text()
    output = run("sh", "\n".join(re.findall(r"^fednpg .*", text, re.M)), tmp_path)
    assert "5, 0 skipped" in output


def test_the_settings_page_is_what_the_model_generates(capsys):
    runpy.run_path(str(ROOT / "docs/settings.py"))
    generated = capsys.readouterr().out
    assert generated == (ROOT / "docs/settings.md").read_text(), "run make settings"


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: fednpg\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == fednpg.__all__


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_into_the_manual_leads_to_a_heading(page):
    for name, anchor in re.findall(r"\]\(([\w/]+\.md)?#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (name or page.name)).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings]
