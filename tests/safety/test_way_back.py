"""Earlier policies, the way back to one, and a run's status."""

import json

import numpy as np
import pytest
import tanks
from checks import logged, wait_until, weights
from deployments import CONSENT, Deployment, in_thread

import fednpg
from fednpg.policy import earlier
from fednpg.runs.folder import RunFolder


def test_each_iterations_policy_is_kept_and_can_be_evaluated(train):
    short, run = train(iterations=2), train(iterations=5)
    assert weights(fednpg.load(run.path, iteration=2)) == weights(short.policy)
    assert list(earlier.kept_files(run.path)) == [0, 1, 2, 3, 4, 5]
    assert fednpg.evaluate(run.path, iteration=2) == fednpg.evaluate(short.path)
    with pytest.raises(fednpg.InputError, match="iteration 9; it has those of 0, 1, 2"):
        fednpg.load(run.path, iteration=9)


@pytest.mark.parametrize(("size", "most"), [(10_000, 80), (10**9, 10)])
def test_the_kept_policies_are_few_and_cover_the_whole_run(size, most):
    kept = []
    for iteration in range(3001):
        kept.append(iteration)
        kept = sorted(set(kept) - set(earlier.surplus(kept, size)))
        assert len(kept) <= most
    assert (kept[0], kept[-2:]) == (0, [2999, 3000])
    assert np.diff(kept).max() <= 3 * 3000 / most


@pytest.mark.parametrize("mode", [{}, {"personal": True, "checkpoint_every": 1}, {"replay": True}])
def test_going_back_destroys_nothing_and_training_goes_on_from_there(train, mode):
    run = train(iterations=6, **mode)
    agent = 1 if "personal" in mode else None
    then, latest = (fednpg.load(run.path, agent=agent, iteration=it) for it in (2, 6))

    back = fednpg.resume(run.path, from_iteration=2, progress=False)
    assert back.metrics == run.metrics
    assert (fednpg.status(run.path).went_back_to, fednpg.status(run.path).return_mean) == (2, None)
    np.testing.assert_allclose(fednpg.load(run.path, agent=agent).parameters, then.parameters, 1e-5)

    on = fednpg.resume(run.path, iterations=8, progress=False)
    assert [it.went_back_to for it in on.metrics[5:]] == [None, 2, None]
    assert weights(fednpg.load(run.path, agent=agent, iteration=6)) == weights(latest)
    after = fednpg.load(run.path, agent=agent, iteration=7).parameters
    assert np.linalg.norm(after - then.parameters) < np.linalg.norm(after - latest.parameters)


def test_a_way_back_that_does_not_exist_changes_nothing(train):
    run = train(iterations=2)
    before = (run.path / "checkpoint.safetensors").read_bytes()
    with pytest.raises(fednpg.InputError, match="has not kept"):
        fednpg.resume(run.path, from_iteration=7)
    assert (run.path / "checkpoint.safetensors").read_bytes() == before


def test_the_status_of_a_run_is_there_while_it_goes_on(train, tmp_path, command):
    seen = []
    run = train(
        tanks.throttle,
        out=tmp_path / "run",
        fallback=tanks.gentle,
        limit="wear=1",
        iterations=4,
        callback=lambda _: seen.append(fednpg.status(tmp_path / "run")),
    )
    assert [(it.running, it.iteration) for it in seen] == [(True, k) for k in (1, 2, 3, 4)]
    code, out, _ = command("status", run.path)
    headline, header, first, *_ = out.splitlines()
    assert (code, headline.startswith("run, not running: iteration 4 of 4")) == (0, True)
    assert header.split()[:5] == ["agent", "return", "controller", "ahead", "fallbacks"]
    assert first.split()[2] == "2"
    as_json = json.loads(command("status", run.path, "--json")[1])
    assert as_json["agents"][1]["costs"]["wear"]["controller"] == pytest.approx(0.4)


def test_a_policy_that_the_controller_must_rescue_is_not_ahead(train):
    """This policy earns more than the controller, but with far too much wear."""
    greedy = train(tanks.throttle, iterations=15, gamma=0)
    guarded = {"fallback": tanks.gentle, "limit": "wear=1", "target_return": 2.0}
    run = train(tanks.throttle, init_policy=greedy.path, iterations=6, **guarded)
    first = fednpg.status(run.path).agents[0]
    assert (first.return_mean > first.controller_return, first.taken_back) == (True, 1)
    assert (first.is_ahead, run.stopped_by) == (False, "iterations")


def test_a_site_keeps_its_policy_when_the_server_has_another_for_that_iteration(train, tmp_path):
    folder = RunFolder(tmp_path)
    left, other = (train(iterations=2, seed=seed).policy for seed in (0, 1))
    folder.keep_earlier(left)
    folder.keep_earlier(other)
    assert weights(fednpg.load(tmp_path, iteration=2)) == weights(left)


def test_a_program_is_told_at_once_of_a_missing_cost_or_a_forgotten_safeguard(tmp_path):
    place, env = Deployment(tmp_path), tanks.Tank()

    def connected(**options):
        spaces = env.observation_space, env.action_space
        options |= {"certs": place.certs / "a", "out": tmp_path / "a"}
        return fednpg.connect(place.address, *spaces, **options)

    with connected(fallback=tanks.sluggish, limit={"wear": 1}) as site:
        wait_until((tmp_path / "a/fallback.safetensors").exists)
        site.act(np.zeros(1))
        with pytest.raises(fednpg.InputError, match="no step has had info"):
            site.observe(0.0, np.zeros(1), False, True)
    with pytest.raises(fednpg.InputError, match="has the fallback 'sluggish'"):
        connected(limit={"wear": 1})
    with pytest.raises(fednpg.InputError, match="has a limit on 'wear'"):
        connected(fallback=tanks.sluggish)
    connected(fallback="none", limit={"wear": np.inf})


def test_the_status_of_what_is_no_run_says_so(tmp_path):
    with pytest.raises(fednpg.InputError, match="holds no run"):
        fednpg.status(tmp_path)


@pytest.mark.slow
def test_sites_keep_their_own_safeguards_and_a_server_knows_only_who_is_there(tmp_path):
    """The server's policy starts from scratch, and so is rubbish for these tanks."""
    place = Deployment(tmp_path)
    server = place.serving(agents=2, steps=64, iterations=30, log_std=-2)
    joined = place.joining(
        "a", tanks.tank, env_args={"most": 3.0}, fallback="tanks:sluggish", out=tmp_path / "a"
    )
    wait_until(lambda: (place.run / "status.json").exists())
    waiting = fednpg.status(place.run)
    assert (waiting.kind, [it.name for it in waiting.agents]) == ("server", ["a"])

    def program(**options):
        env = tanks.Tank(most=3.0)
        spaces = env.observation_space, env.action_space
        options |= {"certs": place.certs / "b", "out": tmp_path / "b"} | CONSENT
        with fednpg.connect(place.address, *spaces, fallback=tanks.sluggish, **options) as site:
            while site.running:
                (observation, _), ends = env.reset(), ()
                while not any(ends):
                    action = site.act(observation)
                    assert site.controller_acted
                    observation, reward, *ends, _ = env.step(action)
                    site.observe(reward, observation, *ends, {"wear": 1}, action=action)
        return env.returns

    returns = in_thread(program, shadow=True, limit={"wear": 30}).result(120)
    server.result(60), joined.result(60)
    assert np.mean(returns) == pytest.approx(-0.6, abs=0.1)

    (a,), (b,) = (fednpg.status(tmp_path / name).agents for name in "ab")
    assert (a.name, a.fallback_share > 0.9, "worse" in a.held_back) == ("a", True, True)
    assert (b.name, b.fallback_share, b.costs["wear"].controller) == ("b", 1, 20)
    assert logged(tmp_path / "a")[-1].controller_return == pytest.approx(-0.6, abs=0.3)
    assert fednpg.load(tmp_path / "a", iteration=29).iterations == 29
    assert (tmp_path / "b/fallback.safetensors").exists()
    for site in fednpg.status(place.run).agents:
        assert (site.controller_return, site.costs, site.return_mean) == (None, {}, None)
    assert b"wear" not in b"".join(it.read_bytes() for it in place.run.glob("*.*"))
