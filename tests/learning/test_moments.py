"""The normaliser, as a federation learns it."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from federations import Federation
from toys import Target, error_on_target

from fednpg.federation.messages import Update
from fednpg.learning import moments


def showing(change):
    """Make the target task, with its observations passed through `change(seen, count, random)`."""

    class Changed(Target):
        count = 0

        def observe(self):
            self.count += 1
            return change(super().observe(), self.count, self.np_random)

    return Changed


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e6, 1), (1e10, 1), (0, 1e-30), (0, 1e12)])
def test_it_has_the_moments_of_all_agents_observations_at_any_scale(offset, scale):
    env = showing(lambda seen, *_: scale * (seen + offset))
    federation = Federation(env, steps=(64, 256))
    federation.iterate(12)
    mean, spread, _ = federation.server.shared.normaliser
    np.testing.assert_allclose(mean / scale - offset, [0, 7], atol=0.03)
    np.testing.assert_allclose(spread, [scale / np.sqrt(3), 1], rtol=0.06)


@pytest.mark.parametrize("at", [20, 100, 1000])
@pytest.mark.parametrize("outlier", [1e9, -1e200])
def test_an_outlier_moves_it_little_and_its_agent_is_named(train, caplog, at, outlier):
    faulty = showing(lambda seen, count, _: np.array([outlier, 7]) if count == at else seen)
    policy = train([Target, faulty, Target], agents=3, iterations=40, gamma=0).policy
    assert policy.normaliser.scale[0] == pytest.approx(1 / np.sqrt(3), rel=0.05)
    assert error_on_target(policy) < 0.06
    assert [text.split(":")[0] for text in caplog.messages] == ["agent 1"]


def test_it_follows_a_feature_that_grows():
    federation = Federation(showing(lambda seen, count, _: seen * [1 if count < 200 else 1e3, 1]))
    federation.iterate(20)
    assert 200 < federation.server.shared.normaliser.scale[0] < 600


def test_a_site_that_restarts_counts_only_for_what_it_has_seen():
    federation = Federation()
    fresh = Federation(lambda: Target(offset=3))
    federation.iterate(11)
    federation.clients[1] = fresh.clients[1]
    federation.iterate(1)
    federation.iterate(1)  # the normaliser moves in one of these two
    assert 0.05 < federation.server.shared.normaliser.mean[0] < 3 * 2 / 24 + 0.05


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["tiny", "outlier"])
def test_cartpole_is_solved_in_spite_of_its_observations(train, fault):
    def make(faulty):
        steps = iter(range(10**9))

        def change(observation):
            if fault == "tiny":
                return 1e-9 * observation
            return observation + np.float32(1e9 * (faulty and next(steps) == 1500))

        return lambda: gym.wrappers.TransformObservation(gym.make("CartPole-v1"), change, None)

    settings = {"steps": 512, "hidden": (64, 64), "critic_hidden": (64, 64), "iterations": 100}
    run = train(
        [make(False), make(True), make(False)], agents=3, target_return=450, delta=0.02, **settings
    )
    assert run.stopped_by == "target_return"


def test_a_move_of_the_normaliser_does_not_change_the_critics_values():
    federation = Federation(log_std=-2)
    federation.iterate(3)
    spec = federation.spec
    before = federation.server.shared
    mean = np.array([1.0, -2.0])
    scale = np.array([3.0, 0.5])
    before = replace(before, normaliser=before.normaliser.moved_to(mean, scale))
    move = moments.encode(mean + 0.3 * scale, 0.8 * scale, before.normaliser)
    after = spec.states.advance(before, Update(0.0, move, False, b"", ()))
    states = mean + scale * np.random.default_rng(0).normal(size=(50, len(mean)))

    def outputs(shared):
        inputs = shared.normaliser(states)
        mlp = spec.critic.mlp
        return mlp.apply(mlp.unflatten(shared.critic.parameters), inputs)

    np.testing.assert_allclose(after.normaliser.scale, 0.8 * scale, rtol=1e-3)
    np.testing.assert_allclose(outputs(after), outputs(before), atol=1e-5)
    leap = moments.encode(mean, 100 * scale, before.normaliser)
    kept = spec.states.advance(before, Update(0.0, leap, False, b"", ())).critic
    assert kept.parameters.tobytes() == before.critic.parameters.tobytes()
