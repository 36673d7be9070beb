"""Many environments per agent: copies, vectors with each kind of autoreset, and compiled ones."""

from functools import partial
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
from checks import outcome
from deployments import Deployment
from lockstep_toys import LIMIT, JaxKeyed, JaxScene, JaxWalk, SameStep, Walk, vector
from toys import Counter

import fednpg
from fednpg import InputError
from fednpg.collectors.choice import chosen_collector
from fednpg.envs.interface import spaces_of
from fednpg.envs.making import sources, time_limit
from fednpg.federation.spec import Spec
from fednpg.presets import resolve, with_defaults
from fednpg.storage.tensors import load_tree, save_tree

FORMS = {"copies": Walk, "compiled": JaxWalk}
FORMS |= {mode.value: vector(mode) for mode in getattr(gym.vector, "AutoresetMode", ())}
forms = pytest.mark.parametrize("env", FORMS.values(), ids=FORMS)


def collector_of(env, envs=4, **settings):
    settings = resolve({"agents": 1, "envs": envs, "hidden": 8, "info": "place"} | settings)
    (source,) = sources(settings, env)
    made = source.make(0)
    spec = Spec(with_defaults(settings, 0.9, spaces_of(made)).learning, spaces_of(made))
    chosen = chosen_collector(source, made, spec.learning, 0, 0, settings.measured)
    return chosen, spec.behaviour(spec.states.initial)


def check_against_single_steps(batch):
    """It gives the place at each episode's end."""
    walk, finals, places = (
        Walk(),
        dict(zip(batch.truncations, batch.final_observations, strict=True)),
        [],
    )
    for at, state in enumerate(batch.observations):
        walk.put(*state)
        assert batch.legal[at].tolist() == walk.action_masks()
        after, reward, terminated, truncated, _ = walk.step(int(batch.choices[at, 0]) - 1)
        assert batch.rewards[at] == reward
        assert batch.ends[at] >= (terminated or truncated)
        assert (at in finals) == (batch.ends[at] and not terminated)
        if not terminated:
            following = finals[at] if batch.ends[at] else batch.observations[at + 1]
            assert following.tolist() == after.tolist()
        places += [after[0]] * (terminated or truncated)
    return places


@forms
def test_its_transitions_limits_and_final_observations_are_those_of_single_steps(env):
    collector, behaviour = collector_of(env)
    for iteration in (1, 2, 3):
        batch = collector.collect(behaviour, 120, iteration)
        places = check_against_single_steps(batch)
        assert len(batch.rewards) == 120
        assert batch.observations[:, 1].max() == LIMIT - 1
        # Three first episodes may go unlogged, and a few steps too many are dropped.
        assert -3 * (iteration == 1) <= len(batch.returns) - len(places) < 4
        assert batch.measures[:, 0].tolist() == [0, len(batch.returns)]
        starts = batch.observations[batch.observations[:, 1] == 0, 0]
        assert len(set(starts)) == len(starts) > 15


@pytest.mark.parametrize("env", [JaxWalk, Walk])
def test_a_return_is_of_the_whole_episode_across_batches(env):
    def returns(steps):
        collector, behaviour = collector_of(env, 1 if env is JaxWalk else 2)
        return [collector.collect(behaviour, steps, iteration) for iteration in range(1, 9)]

    batches = returns(4)
    begun = np.concatenate(
        [batch.observations[batch.observations[:, 1] == 0, 0] for batch in batches]
    )
    # An episode of n steps from x pays n·x and a whole number.
    for total in np.concatenate([batch.returns for batch in batches]):
        misses = (total - np.outer(range(2, LIMIT + 1), begun) + 0.5) % 1 - 0.5
        assert np.abs(misses).min() < 1e-5
    if env is JaxWalk:
        rewards = np.concatenate([batch.rewards for batch in batches])
        times = np.concatenate([batch.observations[:, 1] for batch in batches])
        expected = [episode.sum() for episode in np.split(rewards, np.flatnonzero(times == 0)[1:])][
            :-1
        ]
        found = np.concatenate([batch.returns for batch in batches])
        np.testing.assert_allclose(found[: len(expected)], expected, atol=1e-5)


@forms
def test_whole_episodes_are_whole(env):
    collector, behaviour = collector_of(env)
    for episode in islice(collector.episodes(behaviour, 1), 10):
        (place,) = check_against_single_steps(episode)
        assert episode.observations[:, 1].tolist() == list(range(len(episode.rewards)))
        assert episode.returns == pytest.approx([episode.rewards.sum()])
        assert episode.measures[1].tolist() == [1, place]


@forms
@pytest.mark.slow
def test_it_learns_under_masks_and_resumes_exactly(train, env, caplog):
    settings = {"envs": 8, "secure": True, "thinning": 2, "steps": 128, "gamma": 0.9}
    whole, half = (train(env, iterations=count, **settings) for count in (12, 5))
    fednpg.resume(half.path, iterations=12, env=env, progress=False)
    assert outcome(half.path) == outcome(whole.path)
    assert "not exact" not in caplog.text
    assert whole.metrics[-1].env_steps == 12 * 256
    assert fednpg.evaluate(whole.path, env=env).return_mean > 4


@pytest.mark.parametrize("env", [JaxWalk, lambda: gym.wrappers.TimeLimit(Walk(), LIMIT)])
def test_sub_environments_start_out_of_step_and_their_short_episodes_are_not_logged(env):
    collector, behaviour = collector_of(env, LIMIT, steps=LIMIT)
    behaviour.network.model.matrices(behaviour.parameters)[-1][-1] = 0, 50, 0  # it stands still
    first = collector.collect(behaviour, LIMIT * LIMIT, 1)
    assert first.returns == pytest.approx([LIMIT * first.observations[0, 0]])
    assert first.measures[1, 0] == 1
    assert len(set(collector.collect(behaviour, LIMIT, 2).observations[:, 1])) >= LIMIT - 1


def test_a_compiled_policy_with_pictures_is_the_one_that_learns():
    collector, behaviour = collector_of(JaxScene)
    random, network = np.random.default_rng(0), behaviour.network
    behaviour.parameters[:] = random.normal(0, 0.3, network.size)
    network.unflatten(behaviour.parameters).weights[-1].weights[:] *= 1e4  # so no draw matters
    behaviour.normaliser.mean[:] = random.random(network.features.width)
    batch = collector.collect(behaviour, 80, 1)
    outputs = network.outputs(behaviour.parameters, behaviour.inputs(batch.observations))
    assert batch.observations.dtype == np.uint8
    assert len(np.unique(batch.choices)) > 1
    assert np.array_equal(np.where(batch.legal, outputs, -np.inf).argmax(1), batch.choices[:, 0])


def test_each_task_gets_its_fastest_form():
    def form(env, **settings):
        collector, _ = collector_of(env, **settings)
        group = getattr(collector.driver, "group", collector.driver)
        return type(getattr(group, "vector", group)).__name__

    assert form("CartPole-v1") == "CartPoleVectorEnv"
    assert form("CartPole-v1", wrapper="toys:Halved") == form("Pendulum-v1") == "Copies"
    assert form("CartPole-v1", envs=1) == "Single"
    assert form("lockstep_toys:JaxWalk", envs=1) == "CompiledDriver"
    assert form(JaxWalk, wrapper="toys:Halved") == "Copies"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phys2d/CartPole-v1", "phys2d/Pendulum-v0"])
def test_gymnasiums_own_are_compiled_and_step_as_they_do_singly(name):
    collector, behaviour = collector_of(name, 2, env_args={"max_episode_steps": 15})
    batch, env = collector.collect(behaviour, 80, 1), gym.make(name).unwrapped
    spaces, finals = spaces_of(env), iter(batch.final_observations)
    assert type(collector.driver).__name__ == "CompiledDriver"
    assert np.diff(np.flatnonzero(batch.ends), prepend=-1).max() == 15
    for at, seen in enumerate(batch.observations):
        env.state = seen if len(seen) == 4 else np.array([np.arctan2(*seen[1::-1]), seen[2]])
        after, reward, terminated, *_ = env.step(
            spaces.as_action(spaces.action_map(batch.choices[at]))
        )
        assert batch.rewards[at] == pytest.approx(reward, abs=1e-4)
        assert terminated == (batch.ends[at] and at not in batch.truncations)
        if not terminated:
            following = next(finals) if batch.ends[at] else batch.observations[at + 1]
            np.testing.assert_allclose(following, after, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["lockstep_toys:JaxWalk", "CartPole-v1", "lockstep_toys:Walk-v0"])
def test_a_seed_gives_one_policy_on_any_workers_and_on_sites(
    train_on_workers, spawn, tmp_path, env
):
    deployment = Deployment(tmp_path, spawn, "ab")
    server = deployment.serve("--envs=4", "--iterations=4")
    sites = [deployment.join(name, "--seed=0", env=env) for name in "ab"]
    run = train_on_workers(env, envs=4, workers=1, secure=True)
    assert [process.wait(120) for process in (server, *sites)] == [0, 0, 0]
    assert fednpg.load(deployment.run).parameters.tobytes() == run.policy.parameters.tobytes()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Walk, {"envs": 5}, "cannot share 64 steps evenly; try --steps 65"),
        (Walk, {"agents": 10_000, "steps": 10**6}, "this machine has"),
        (partial(gym.vector.SyncVectorEnv, [Walk] * 2), {}, "use --envs 2"),
    ],
)
def test_what_cannot_work_is_refused_before_any_step(train, env, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(env, out=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("limit", "longest"), [(-1, range(8, 99)), (None, range(8, 99)), (3, [3])])
def test_a_time_limit_means_the_same_in_a_native_vector_as_in_gym_make(limit, longest):
    collector, behaviour = collector_of("CartPole-v1", env_args={"max_episode_steps": limit})
    assert collector.collect(behaviour, 200, 1).returns.max() in longest


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [("Pendulum-v1", 400, 400), ("Pendulum-v1", -1, None), ("CartPole-v1", 900, 900)],
)
def test_a_vector_has_the_time_limit_that_it_was_made_with(name, given, expected):
    make = partial(gym.make_vec, name, max_episode_steps=given)
    assert time_limit(sources(resolve({}), make)[0].make()) == expected


def test_evaluation_runs_a_vectors_episodes_whole(train):
    def make(num_envs):
        return gym.make_vec("Pendulum-v1", num_envs, max_episode_steps=400)

    path = train(make, envs=2, iterations=1).path
    assert fednpg.evaluate(path, env=make, episodes=1).lengths == (400,)


@pytest.mark.parametrize("metadata", [{}, {"autoreset_mode": "SameStep"}])
@pytest.mark.parametrize(
    "finals",
    [
        lambda time: {"final_obs": [{"time": own} for own in time]},
        lambda time: {"final_obs": {"time": time}, "final_info": {"place": time[:, 0]}},
        lambda time: {"final_observation": [{"time": own} for own in time], "final_info": [{}] * 4},
    ],
)
def test_a_same_step_vector_gives_its_final_observations_in_any_form(metadata, finals):
    collector, behaviour = collector_of(partial(SameStep, metadata, finals))
    batch = collector.collect(behaviour, 40, 1)
    assert batch.returns.tolist() == batch.final_observations.ravel().tolist() == [5] * 8


@pytest.mark.parametrize("metadata", [{}, {"autoreset_mode": "SameStep"}])
def test_a_same_step_vector_with_no_final_observation_is_named(metadata):
    collector, behaviour = collector_of(partial(SameStep, metadata, lambda _: {}))
    with pytest.raises(InputError, match=r"same step.*info\['final_obs'\]"):
        collector.collect(behaviour, 40, 1)


def test_a_vector_whose_masks_are_lists_of_two_lengths_trains_and_evaluates(train):
    class Pair(Counter):
        action_space = gym.spaces.MultiDiscrete([4, 2])

        def action_masks(self):
            return [np.array([0, 0, 1, 0], bool), np.array([0, 1], bool)]

        def step(self, action):
            assert action.tolist() == [2, 1]
            return super().step(np.zeros(1))

    make = partial(gym.vector.SyncVectorEnv, [Pair] * 2)
    run = train(make, envs=2, iterations=1)
    assert fednpg.evaluate(run.path, env=make, episodes=2).returns == (3, 3)


def test_a_compiled_state_with_a_key_and_a_bfloat16_resumes_exactly(tmp_path):
    (one, behaviour), (other, _) = collector_of(JaxKeyed), collector_of(JaxKeyed)
    one.collect(behaviour, 8, 1)
    save_tree(tmp_path / "state", "state", one.save(), None)
    assert list(other.restore(load_tree(tmp_path / "state", "state")[0])) == []
    expected, found = (
        collector.collect(behaviour, 8, 2).rewards.tolist() for collector in (one, other)
    )
    assert found == expected
