"""Sites that keep their own pace."""

import threading
import time
from functools import partial

import numpy as np
import pytest
from checks import logged, wait_until
from deployments import Deployment, in_thread
from promises import harness
from toys import CALM, Aimed, Target, error_on_target
from worlds import Paid

import fednpg
from fednpg import InputError
from fednpg.presets import resolve


def counting(pause=0.0):
    """A factory, and the threads on which its steps were taken."""
    threads = []

    class Counted(Target):
        def __init__(self):
            super().__init__()
            self.home = threading.get_ident()

        def step(self, action):
            time.sleep(pause)
            threads.append(threading.get_ident() == self.home)
            return super().step(action)

    return Counted, threads


@pytest.mark.parametrize("mode", [{"robust": True}, {"epsilon": 1}, {"episodes": 4}])
def test_it_is_refused_where_a_mode_needs_lockstep(mode):
    with pytest.raises(InputError, match="keep lockstep"):
        resolve({"own_pace": True} | mode)


@pytest.mark.slow
def test_a_slow_site_holds_nobody_up_and_is_in_every_sum(tmp_path):
    deployment, (slow, steps) = Deployment(tmp_path), counting(pause=0.03)
    server = deployment.serving(agents=3, iterations=60, gamma=0, steps=128)
    sites = [deployment.joining(it) for it in "ab"] + [deployment.joining("c", slow)]
    run, own = server.result(200), sites[2].result(30).metrics
    assert {it.agents for it in run.metrics} == {(0, 1, 2)}
    assert not any(it.left_out or it.repaired for it in run.metrics)
    assert 0.8 * len(steps) < own[-1].env_steps < 60 * 128 / 2
    assert all(steps)  # on the thread that made the environment
    assert run.metrics[-1].env_steps == sum(it.result(30).metrics[-1].env_steps for it in sites)
    assert error_on_target(run.policy) < 0.1


@pytest.mark.slow
def test_the_deadline_is_for_replies_and_a_batch_takes_as_long_as_it_needs(tmp_path):
    deployment = Deployment(tmp_path)
    server = deployment.serving(iterations=2, steps=256, timeout=4)
    for name in "ab":
        deployment.joining(name, env_args={"pause": 0.025})
    totals = [it.env_steps for it in server.result(200).metrics]
    assert totals[0] == 512
    assert totals[1] - totals[0] > 256


@pytest.mark.parametrize("slow_aim", [0.6, -0.6])
def test_a_sites_pace_does_not_set_its_weight(train, monkeypatch, slow_aim):
    """Two sites want −0.3, and the third, which is 16 times slower, wants 0.6. So one policy 0."""
    harness.keep_own_paces(monkeypatch, slow=2, slow_steps=16)
    sites = [partial(Aimed, aim) for aim in (-slow_aim / 2, -slow_aim / 2, slow_aim)]
    run = train(sites, agents=3, steps=256, own_pace=True, secure=True, iterations=60, **CALM)
    assert run.metrics[-1].env_steps == 3 * 256 + 59 * (2 * 256 + 16)
    assert abs(run.policy.predict([0.0, 7.0])[0].item()) < 0.06


def test_no_figure_in_the_servers_metrics_or_log_gives_a_slow_sites_return(
    train, monkeypatch, caplog
):
    """Two federations have the same mean, and look the same, though their slow sites differ."""
    harness.set_min_sites(monkeypatch, 3)
    shown = []
    for pays in ((1, 2, 3, 10), (4, 4, 4, 4)):
        with monkeypatch.context() as patch:
            harness.keep_own_paces(patch, slow=3, slow_steps=8)
            sites = [partial(Paid, pay, 100) for pay in pays]
            run = train(sites, agents=4, own_pace=True, secure=True, iterations=30)
        logged_columns = ("return_mean", "episodes", "agents", "agent_returns", "env_steps", "info")
        shown.append([[getattr(it, name) for name in logged_columns] for it in run.metrics])
        shown[-1] += [it.message for it in caplog.records if it.name != "fednpg.federation.agent"]
        caplog.clear()
        assert {it.return_mean for it in run.metrics} == {None, 400}
    assert shown[0] == shown[1]


@pytest.mark.slow
def test_most_steps_of_a_loop_are_learned_from(tmp_path):
    deployment = Deployment(tmp_path)
    server = deployment.serving(iterations=40, gamma=0, steps=128)

    def plant(name):
        env, steps = Target(), []
        place = {"certs": deployment.certs / name, "out": tmp_path / name, "min_sites": 2}
        spaces = env.observation_space, env.action_space
        with fednpg.connect(deployment.address, *spaces, **place) as site:
            observation, _ = env.reset()
            while site.running:
                steps.append(site.policy.iterations)
                observation, reward, ended, _, _ = env.step(site.act(observation))
                site.observe(reward, observation, ended, False)
                observation = env.reset()[0] if ended else observation
                time.sleep(0.005)
        taken = np.count_nonzero(np.array(steps) < 40)
        return logged(tmp_path / name)[-1].env_steps / taken

    shares = [in_thread(plant, name) for name in "ab"]
    assert error_on_target(server.result(300).policy) < 0.1
    assert all(0.8 < it.result(60) <= 1 for it in shares)


@pytest.mark.slow
@pytest.mark.parametrize(("min_sites", "goes_on"), [(2, True), (3, False)])
def test_a_run_goes_on_with_a_majority_but_not_below_a_sites_minimum(
    tmp_path, caplog, min_sites, goes_on
):
    deployment, broken = Deployment(tmp_path), threading.Event()

    class Breaking(Target):
        def step(self, action):
            assert not broken.is_set()
            return super().step(action)

    finished = threading.Event()
    server = deployment.serving(
        agents=3, iterations=10**6, callback=lambda _: not finished.is_set()
    )
    deployment.joining("a", min_sites=min_sites)
    deployment.joining("b")
    third = deployment.joining("c", Breaking)
    deployment.next_iteration(lambda it: len(it.agents) == 3)
    broken.set()
    assert "AssertionError" in str(third.exception(60))
    if goes_on:
        deployment.next_iteration(lambda it: it.agents == (0, 1))
    else:
        wait_until(lambda: "2 sites are ready, and the minimum is 3" in caplog.text)
    deployment.joining("c")
    deployment.next_iteration(lambda it: len(it.agents) == 3)
    finished.set()
    assert min(len(it.agents) for it in server.result(60).metrics) == min_sites
    assert caplog.text.count("sample iteration") <= 1
