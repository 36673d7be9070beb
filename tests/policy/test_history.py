"""A policy that sees its last observations and actions."""

from functools import partial
from time import sleep

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from brought import Linear, Mixed, Spot
from checks import outcome
from deployments import Deployment
from gymnasium.experimental.functional import FuncEnv
from gymnasium.spaces import Box, Discrete, Tuple
from promises import harness
from toys import Target

import fednpg
from fednpg import InputError
from fednpg.collectors.base import Behaviour
from fednpg.collectors.demos import Demonstrator, demonstrated
from fednpg.collectors.own_loop import Order, Recorder
from fednpg.envs.interface import spaces_of
from fednpg.policy.history import History

LENGTH, LIMIT = 3, 7


class Clock(gym.Env):
    """It shows the episode's step and a random number. It pays for the number before that."""

    observation_space = Box(-9, 9, (2,), np.float64)
    action_space = Tuple([Discrete(3, start=1), Box(-1, 1, (1,))])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.last, self.now = 0, 0.0, self.np_random.uniform(-1, 1)
        return np.array([0, self.now]), {}

    def step(self, action):
        reward = -((action[1][0] - self.last) ** 2)
        self.time, self.last, self.now = self.time + 1, self.now, self.np_random.uniform(-1, 1)
        return np.array([self.time, self.now]), reward, False, self.time == LIMIT, {}


class CompiledClock(FuncEnv):
    observation_space, action_space = Clock.observation_space, Clock.action_space
    max_episode_steps = LIMIT

    def __init__(self):
        pass

    def initial(self, rng, params=None):
        return jnp.array([0, jax.random.key_data(rng)[0] / 2.0**32])

    def transition(self, state, action, rng, params=None):
        return self.initial(rng).at[0].set(state[0] + 1)

    def observation(self, state, rng, params=None):
        return state

    def reward(self, state, action, next_state, rng, params=None):
        return action[1][0]

    def terminal(self, state, rng, params=None):
        return jnp.asarray(False)


def vector(mode, num_envs):
    return gym.vector.SyncVectorEnv([Clock] * num_envs, autoreset_mode=mode)


def expected_row(observations, choices):
    """The definition, for the last of an episode's observations."""
    row, now = list(observations[-1]), len(observations) - 1
    for at in range(now, now - LENGTH, -1):
        if at < 1:
            row += [0] * 6
            continue
        draw, pick = choices[at - 1]
        row += [*(observations[at] - observations[at - 1]), np.clip(draw, -1, 1)]
        row += [pick == it for it in range(3)]
    return row


AUTORESETS = ["NextStep", "SameStep", "Disabled"] * hasattr(gym.vector, "AutoresetMode")
COLLECTORS = {
    "single": (Clock, 1),
    "own_loop": (Clock, 1),
    "copies": (Clock, 2),
    "compiled": (lambda: CompiledClock(), 2),
    **{it: (partial(vector, it), 2) for it in AUTORESETS},
}


@pytest.mark.parametrize("name", COLLECTORS)
def test_every_collector_gives_the_rows_of_the_definition(train, monkeypatch, name):
    (env, envs), batches = COLLECTORS[name], []
    if name == "own_loop":
        harness.step_in_own_loops(monkeypatch)
    harness.on_batches(monkeypatch, lambda _, batch: batches.append(batch) or batch)
    train(env, envs=envs, history=LENGTH, agents=1, steps=64, iterations=2, log_std=0)
    going_on, carried = {}, 0  # each episode so far, by the observation that it has come to
    for batch in batches:
        finals = dict(zip(batch.truncations, batch.final_observations, strict=True))
        for step, (row, choice) in enumerate(zip(batch.observations, batch.choices, strict=True)):
            if row[0] == 0:
                seen, chosen = [], []
            elif step == 0 or batch.ends[step - 1]:
                if (key := tuple(row[:2])) not in going_on:  # a vector's spare step was dropped
                    seen = None
                else:
                    (seen, chosen), carried = going_on[key], carried + 1
            if seen is None:
                continue
            seen, chosen = [*seen, row[:2]], [*chosen, choice]
            np.testing.assert_allclose(row, expected_row(seen, chosen), atol=1e-6)
            if (final := finals.get(step)) is not None:
                wanted = expected_row([*seen, final[:2]], chosen)
                np.testing.assert_allclose(final, wanted, atol=1e-6)
                going_on[tuple(final[:2])] = seen, chosen
    assert carried
    assert np.abs(batches[0].choices[:, 0]).max() > 1  # so that clipping shows


def played(predict, steps=2 * LIMIT):
    """The mean reward of three environments out of step, run as Stable-Baselines3 runs a model."""
    envs = [Clock() for _ in range(3)]
    seen = np.array([env.reset(seed=at)[0] for at, env in enumerate(envs)])
    envs[0].time, state, starts, rewards = 3, None, np.ones(3, bool), []
    for _ in range(steps):
        actions, state = predict(seen, state=state, episode_start=starts, deterministic=True)
        for at, env in enumerate(envs):
            seen[at], reward, _, starts[at], _ = env.step([it[at] for it in actions])
            seen[at] = env.reset()[0] if starts[at] else seen[at]
            rewards.append(reward)
    return np.mean(rewards)


def test_it_learns_to_recall_and_the_saved_policy_and_its_onnx_graph_keep_the_history(
    train, tmp_path
):
    run = train(Clock, history=LENGTH, gamma=0, iterations=40)
    policy = fednpg.load(run.path)
    # With no history, the best reward is -1/3 at every step but the first.
    assert played(policy.predict) > -0.08
    assert fednpg.evaluate(run.path, env=Clock).return_mean > -0.08 * LIMIT
    session = onnxruntime.InferenceSession(fednpg.export(run.path, tmp_path / "a.onnx"))

    def exported(seen, state, episode_start, deterministic):
        state = np.full((3, 18), 5.0) if state is None else state  # a start ignores it
        inputs = {"observation": seen, "state": state, "episode_start": episode_start}
        *actions, after = session.run(["action.0", "action.1", "next_state"], inputs)
        np.testing.assert_allclose(after, policy.predict(**inputs)[1], atol=1e-5)
        return actions, after

    assert played(exported) == pytest.approx(played(policy.predict), abs=1e-5)
    more = train(Clock, init_policy=run.path, gamma=0, iterations=1)
    assert (more.settings.history, played(more.policy.predict) > -0.08) == (LENGTH, True)


@pytest.mark.parametrize("envs", [1, 2])
def test_with_action_masks_it_resumes_exactly_within_an_episode(train, envs):
    settings = {"history": 2, "envs": envs, "steps": 34}
    whole, half = (train(Mixed, iterations=it, **settings) for it in (3, 1))
    fednpg.resume(half.path, env=Mixed, iterations=3, progress=False)
    assert outcome(half.path) == outcome(whole.path)


class Recalling:
    """A controller with a memory of its own."""

    def __call__(self, observation):
        action = 1, np.array([self.last if observation[0] else 0], "f")
        self.last = observation[1]
        return action


def test_a_controllers_logs_give_the_rows_of_the_definition():
    spaces = spaces_of(Clock())
    logs = demonstrated(Demonstrator("recalling", Recalling(), spaces), Clock(), 0, 0)
    (seen,) = logs.observations
    for at, row in enumerate(logs.seen(np.arange(20), spaces, History.of(spaces, LENGTH))):
        episode = slice(at - at % LIMIT, at + 1)
        np.testing.assert_allclose(row, expected_row(seen[episode], logs.choices[episode]))


@pytest.mark.slow
def test_one_file_of_logs_is_cloned_with_its_history(train, tmp_path):
    logs = demonstrated(Demonstrator("recalling", Recalling(), spaces_of(Clock())), Clock(), 0, 0)
    arrays = {"observations": logs.observations[0], "episode_starts": logs.starts}
    arrays |= {"actions.0": logs.choices[:, 1] + 1, "actions.1": logs.choices[:, :1]}
    np.savez(file := tmp_path / "logs.npz", **arrays)
    assert played(train(Clock, demos=file, history=LENGTH, iterations=1).policy.predict) > -0.02
    np.savez(file, **arrays | {"episode_starts": logs.starts[1:]})
    with pytest.raises(InputError, match="numbers of rows"):
        train(Clock, demos=file, history=LENGTH)


@pytest.mark.slow
def test_a_servers_history_reaches_sites_that_join_and_connect(tmp_path):
    deployment, plant = Deployment(tmp_path), Clock()
    server = deployment.serving(history=LENGTH, gamma=0, iterations=40, own_pace=False)
    other = deployment.joining("a", env=Clock)
    spaces = plant.observation_space, plant.action_space
    with fednpg.connect(
        deployment.address, *spaces, certs=deployment.certs / "b", min_sites=2
    ) as site:
        seen, _ = plant.reset(seed=0)
        while site.running:
            seen, reward, _, over, _ = plant.step(site.act(seen))
            site.observe(reward, seen, False, over)
            seen = plant.reset()[0] if over else seen
            sleep(0.001)
    for policy in (site.policy, other.result(60).policy, server.result(60).policy):
        assert played(policy.predict) > -0.1


@pytest.mark.parametrize("env", ["toys:Target-v0", "toys:Match-v0"])
def test_the_shortest_history_exports_with_either_kind_of_action(train, tmp_path, env):
    policy = train(env, history=1, iterations=1).policy
    seen = np.array([policy.spaces.observation.sample() for _ in range(4)])
    inputs = {"observation": seen, "episode_start": np.arange(4) == 1}
    inputs["state"] = policy.predict(seen[::-1])[1]
    found = onnxruntime.InferenceSession(fednpg.export(policy, tmp_path / "a.onnx")).run(
        None, inputs
    )
    for ours, wanted in zip(found, policy.predict(**inputs), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-5)


def test_a_stock_mujoco_task_gets_its_history_too(train, monkeypatch):
    batches = []
    harness.on_batches(monkeypatch, lambda _, batch: batches.append(batch) or batch)
    train("Swimmer-v5", history=1, agents=1, iterations=1)
    rows, choices = batches[0].observations, batches[0].choices
    wanted = np.hstack([np.diff(rows[:, :8], axis=0), choices[:-1].clip(-1, 1)])
    np.testing.assert_array_equal(rows[1:, 8:], wanted)


def test_a_sites_history_begins_anew_after_a_lost_step_and_under_another_length(train):
    short, long = (train(Clock, history=it, iterations=1).policy for it in (1, LENGTH))
    site = Recorder(long.spaces, (made := []).append)
    for time in range(6):
        if time in (0, 2):
            it = long if time else short
            site.posted = Order(Behaviour(it.network, it.parameters, it.normaliser), time and 3)
        site.act([time, 0])
        if time == 4:
            with pytest.raises(InputError, match="reward"):
                site.observe(np.nan, [time + 1, 0], False, False, None)
        else:
            site.observe(0, [time + 1, 0], False, False, None)
    assert made[0]().observations[:, [0, 2]].tolist() == [[2, 0], [3, 1], [5, 0]]


def test_predict_refuses_a_wrong_state_and_an_episode_with_none(train):
    policy = train(Clock, history=LENGTH, iterations=1).policy
    _, state = policy.predict(seen := np.zeros((2, 2)))
    for wrong in (state[:1], state[:, 1:], state * np.nan, "state"):
        with pytest.raises(InputError, match=r"state must be .* shape \(2, 18\)"):
            policy.predict(seen, wrong)
    with pytest.raises(InputError, match="episode_start must be"):
        policy.predict(seen, state, [True] * 3)
    policy.predict(seen, None, [True, True])
    with pytest.raises(InputError, match="no state within an episode"):
        policy.predict(seen, None, [True, False])  # as sb3-contrib's evaluate_policy calls it
    with pytest.raises(InputError, match="no state within an episode"):
        list(map(policy.predict, [seen] * 20))


def test_an_exported_policy_recovers_from_a_nan(train, tmp_path):
    policy = train(Target, history=2, iterations=1).policy
    session = onnxruntime.InferenceSession(fednpg.export(policy, tmp_path / "policy.onnx"))
    state, actions = np.zeros((1, policy.network.history.size)), []
    for step, reading in enumerate([0.1, np.nan, 0.2, 0.3, 0.4]):
        inputs = {"observation": np.array([[reading, 7]]), "episode_start": np.array([not step])}
        action, state = session.run(None, inputs | {"state": state})
        actions.append(action.item())
    assert np.isfinite(actions[2:]).all()
    assert np.isfinite(state).all()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Spot, {"history": 1}, "takes no pictures"),
        (Spot, {"history": 1, "network": Linear}, "takes no pictures"),
        (partial(Spot, (20, 20, 1)), {"history": 256, "network": "mlp"}, "the limit is 100,000"),
        (Clock, {"history": -1}, "history = -1"),
    ],
)
def test_what_cannot_have_a_history_is_refused(train, env, settings, message):
    with pytest.raises(InputError, match=message):
        train(env, **settings)
