"""Pictures, action masks and mixed actions, from training to ONNX."""

import json

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from brought import Mixed, Spot
from federations import Federation
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.vector.utils import batch_space

import fednpg
from fednpg import InputError
from fednpg.collectors.base import Behaviour
from fednpg.collectors.own_loop import Order, Recorder
from fednpg.config import Learning
from fednpg.envs.interface import spaces_of
from fednpg.learning.own_critic import OwnCritic
from fednpg.policy.features import Features, Normaliser, has_pictures
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.saved import Policy
from fednpg.policy.spaces import Spaces, leaves

SEEN = {
    "last": Box(0, 255, (9, 7, 3), np.uint8),
    "first": Box(0, 255, (2, 50, 52), np.uint8),
    "stacked": Box(0, 255, (2, 14, 15, 3), np.uint8),
    "truths": Box(0, 1, (6, 6, 4), bool),
    "floats": Box(-3, 3, (4, 5)),
    "several": Dict(
        a=Box(0, 9, (5, 5), np.uint8),
        b=Tuple([Discrete(3), Box(0, 255, (5, 6, 2), np.uint8)]),
        c=Box(-1e6, 1e6, (3,), np.float64),
    ),
}


def random_policy(spaces, network, **architecture):
    random = np.random.default_rng(0)
    learning = Learning(network=network, hidden=(8,), squash=True, **architecture)
    built = PolicyNetwork.build(spaces, learning)
    parameters = built.flatten(built.init(random)) + random.normal(0, 0.1, built.size).astype("f")
    scales = random.uniform(0.1, 1, (2, built.features.width))
    return Policy(spaces, built, parameters, Normaliser(*scales, np.array(10.0)), 0)


def exported(policy, observations, folder, **masks):
    session = onnxruntime.InferenceSession(fednpg.export(policy, folder / "policy.onnx"))
    if isinstance(policy.spaces.observation, Dict):
        observations = policy.spaces.flatten(observations)
    results = session.run(None, {"observation": observations, **masks})
    layout = json.loads(session.get_modelmeta().custom_metadata_map["fednpg.layout"])
    return dict(zip((it.name for it in session.get_outputs()), results, strict=True)), layout


def drawn(space, count):
    batch = batch_space(space, count)
    batch.seed(0)
    return batch.sample()


@pytest.mark.parametrize(("name", "padded"), [*((it, True) for it in SEEN), ("stacked", False)])
def test_a_cnn_is_the_same_in_numpy_jax_onnx_and_its_file(name, padded, tmp_path):
    spaces = Spaces(SEEN[name], Box(-2, 2, (2,)))
    policy = random_policy(spaces, "cnn", cnn_geometry={"padded": padded})
    network, observations = policy.network, drawn(SEEN[name], 6)
    policy.save(tmp_path / "policy.safetensors")
    actions, _ = fednpg.load(tmp_path).predict(observations)
    rows = network.features.packed(policy.spaces.flatten(observations))
    inputs = jnp.asarray(network.features.normalised(rows, policy.normaliser))
    in_jax = network.apply(network.unflatten(jnp.asarray(policy.parameters)), inputs, jnp)
    assert actions.std(axis=0).min() > 1e-3
    np.testing.assert_allclose(2 * in_jax, actions, atol=1e-4)
    results, layout = exported(policy, observations, tmp_path)
    np.testing.assert_allclose(results["action"], actions, atol=1e-4)
    parts = layout["inputs"]["observation"]["parts"]
    assert [tuple(it["path"]) for it in parts] == [path for path, _ in leaves(SEEN[name])]
    assert parts[-1]["columns"][1] == policy.spaces.features


@pytest.mark.parametrize("shape", [(13, 14), (15, 15), (27, 32), (49, 51), (64, 96), (128, 128)])
def test_every_row_and_column_counts_in_a_policy_and_an_own_critic(shape):
    spaces = Spaces(Box(0, 255, shape, np.uint8), Box(-2, 2, (2,)))
    policy, (height, width) = random_policy(spaces, "cnn"), shape
    features = policy.network.features
    critic = OwnCritic(features, Learning(critic_hidden=(4,), standardise=False), 0, 0)
    saved = critic.save()
    critic.restore(saved | {"parameters": saved["parameters"] + np.float32(0.01)})
    pictures = np.zeros((1 + height + width, *shape))
    pictures[1 + np.arange(height), np.arange(height)] = 255
    pictures[1 + height + np.arange(width), :, np.arange(width)] = 255
    blank = Normaliser(np.zeros(1), np.full(1, 10.0), np.array(10.0))  # so that nothing saturates
    inputs = features.normalised(features.packed(spaces.flatten(pictures)), blank)
    for outputs in (policy.network.outputs(policy.parameters, inputs)[:, 0], critic.values(inputs)):
        assert (outputs[1:] != outputs[0]).all()


@pytest.mark.parametrize("lead", [(), (4,)])
def test_predict_names_a_part_whose_axes_are_in_another_order(lead):
    space = Dict(a=Box(-1, 1, (2,)), b=Tuple([Box(0, 255, (6, 9, 3), np.uint8)]))
    policy = random_policy(Spaces(space, Box(-1, 1, (1,))), "cnn")
    observation = {"a": np.zeros((*lead, 2)), "b": (np.zeros((*lead, 6, 9, 3)),)}
    assert policy.predict(observation)[0].shape == (*lead, 1)
    with pytest.raises(InputError, match=r"observation\['b'\]\[0\] has the shape .*3, 6, 9\)"):
        policy.predict(observation | {"b": (np.zeros((*lead, 3, 6, 9)),)})


def test_pixels_are_scaled_by_their_channel_and_numbers_keep_their_precision():
    features = Features.of(Dict(a=Box(0, 255, (5, 5, 2), np.uint8), b=Box(0, 1e9, (1,))), True)
    flat = np.r_[np.tile([51, 255], 25), 1e8 + 1][None]
    normaliser = Normaliser(np.array([1e8, 0.1, 0.5]), np.array([2, 0.1, 0.25]), np.array(10.0))
    rows = features.packed(flat)
    assert features.measured(rows, 1).tolist() == [[1e8 + 1, 0.2, 1.0]]
    expanded = features.expanded(features.normalised(rows, normaliser))
    np.testing.assert_allclose(expanded[0], np.r_[np.tile([1, 2], 25), 0.5], rtol=1e-5)
    with pytest.raises(InputError, match="whole numbers from 0 to 255"):
        features.packed(flat / 255)


def test_only_pictures_get_a_cnn_unasked():
    assert [name for name, space in SEEN.items() if not has_pictures(space)] == ["floats"]
    assert not has_pictures(Box(0, 255, (128,), np.uint8))
    assert Federation(Spot, algo="fednpg-lean").settings.network == "mlp"


@pytest.mark.slow
def test_a_batch_of_pictures_stays_bytes():
    federation = Federation(lambda: Spot((40, 40, 3)), critic_epochs=1)
    federation.iterate(2)
    agent = federation.agents[0]
    kept = agent.problem.samples.inputs, agent.save()["critic"]["memory"]["0"]["observations"]
    assert all(it.dtype == np.uint8 and it.nbytes < 1.01 * 64 * 4800 for it in kept)


@pytest.mark.parametrize("algo", ["fednpg-admm", "fednpg-lean", "fedppo"])
@pytest.mark.slow
def test_mixed_actions_are_learned_and_never_illegal(train, algo):
    """The task itself raises on one, in training and in evaluation."""
    settings = {"algo": algo, "gamma": 0, "eval_every": 20, "ppo_lr": 5e-3}
    run = train(lambda: gym.wrappers.TimeLimit(Mixed(), 9), iterations=40, **settings)
    assert run.metrics[-1].eval_return > 21  # the best is 22.5
    assert fednpg.evaluate(run.path, env=Mixed, deterministic=False).return_mean > 15


def test_predict_and_onnx_agree_on_masked_mixed_actions(tmp_path):
    policy, env, states, masks = random_policy(spaces_of(Mixed()), "mlp"), Mixed(), [], []
    env.state = np.array([0, -1])
    # The illegal options are the likeliest.
    policy.network.model.matrices(policy.parameters)[-1][-1, 2:] += 9 * ~env.action_masks()
    for seed in range(40):
        states.append(env.reset(seed=seed)[0])
        masks.append(env.action_masks())
        for deterministic in (True, False):
            env.reset(seed=seed)
            env.step(policy.predict(states[-1], None, None, deterministic, masks[-1])[0])
    actions, _ = policy.predict(np.array(states), action_masks=masks)
    free, _ = policy.predict(np.array(states), action_masks=np.ones_like(masks))
    assert (free["arm"][2][:, 1] == 1).all()
    with pytest.raises(InputError, match="trained with action masks"):
        policy.predict(states[0])
    with pytest.raises(InputError, match="each row of a batch of action masks"):
        policy.predict(np.array(states), action_masks=np.transpose(masks))
    results, layout = exported(policy, np.array(states), tmp_path, action_masks=np.array(masks))
    assert len(results) == len(layout["outputs"]) == 4
    for name, entry in layout["outputs"].items():
        expected = actions
        for key in entry["path"]:
            expected = expected[key]
        assert results[name].dtype == expected.dtype == entry["dtype"]
        np.testing.assert_allclose(results[name], expected, atol=1e-5)


def test_a_program_with_its_own_loop_acts_within_its_masks_and_records_them():
    env, batches = Mixed(), []
    policy = random_policy(spaces_of(env), "mlp")
    recorder = Recorder(policy.spaces, lambda make: batches.append(make()))
    recorder.posted = Order(Behaviour(policy.network, policy.parameters, policy.normaliser), 50)
    (observation, _), masks = env.reset(seed=0), []
    for _ in range(50):
        masks.append(env.action_masks())
        observation, reward, *_ = env.step(recorder.act(observation, masks[-1]))
        recorder.observe(reward, observation, False, False, None)
    assert np.array_equal(batches[0].legal, masks)


@pytest.mark.parametrize(
    ("mask", "message"),
    [([0, 0, 0], "allows no action"), ([1, 1], "must have 3"), ([0, 1, 2], "only true and false")],
)
def test_a_bad_mask_is_named(train, mask, message):
    class Masked(gym.Wrapper):
        def action_masks(self):
            return mask

    with pytest.raises(InputError, match=message):
        train(lambda: Masked(gym.make("toys:Match-v0")))
