"""Sites that keep their own pace."""

import threading
import time

import numpy as np
import pytest
from checks import logged, wait_until
from deployments import Deployment, in_thread
from toys import Target, error_on_target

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
def test_a_slow_site_holds_nobody_up_and_its_steps_count(tmp_path):
    deployment, (slow, steps) = Deployment(tmp_path), counting(pause=0.03)
    server = deployment.serving(agents=3, iterations=60, gamma=0, steps=128)
    sites = [deployment.joining(it) for it in "ab"] + [deployment.joining("c", slow, min_steps=16)]
    run, own = server.result(200), sites[2].result(30).metrics
    assert 3 < sum(2 in it.agents for it in run.metrics) == len(own) < 60
    assert not any(it.left_out or it.repaired for it in run.metrics)
    assert own[-1].env_steps > 0.8 * len(steps)
    assert all(steps)  # on the thread that made the environment
    assert run.metrics[-1].env_steps == sum(it.result(30).metrics[-1].env_steps for it in sites)
    assert error_on_target(run.policy) < 0.1


@pytest.mark.slow
def test_most_steps_of_a_loop_are_learned_from(tmp_path):
    deployment = Deployment(tmp_path)
    server = deployment.serving(iterations=40, gamma=0, steps=128)

    def plant(name):
        env, steps = Target(), []
        place = {"certs": deployment.certs / name, "out": tmp_path / name}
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
