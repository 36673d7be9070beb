"""Action masks, in each form that Gymnasium and PettingZoo give them."""

from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from worlds import Quiz

import fednpg
from fednpg import InputError
from fednpg.config import Learning
from fednpg.envs.padding import Padding, widest
from fednpg.policy.features import Normaliser
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.saved import Policy
from fednpg.policy.spaces import Spaces


def bits(*values):
    return np.array(values, np.int8)


CASES = [
    (Dict(a=Discrete(2), b=Discrete(3)), {"b": bits(0, 1, 0), "a": bits(1, 0)}, [1, 0, 0, 1, 0]),
    (Dict(a=Discrete(2), b=Box(0, 1)), {"a": bits(0, 1), "b": None}, [0, 1]),
    (Tuple([Box(0, 1), Discrete(2), Discrete(2)]), (None, None, bits(0, 1)), [1, 1, 0, 1]),
    (MultiBinary(3), bits(0, 1, 2), [1, 0, 0, 1, 1, 1]),
    (MultiDiscrete([2, 3]), (bits(0, 1), bits(1, 1, 0)), [0, 1, 1, 1, 0]),
    (
        Dict(a=Tuple([MultiBinary(1), Discrete(2)])),
        {"a": (bits(1), None)},
        [0, 1, 1, 1],
    ),
]


@pytest.mark.parametrize(("space", "mask", "expected"), CASES)
def test_a_mask_means_what_it_does_to_the_spaces_sample(space, mask, expected):
    space.sample(mask)  # so Gymnasium takes this form
    spaces = Spaces(Discrete(2), space)
    assert spaces.legal(mask).tolist() == [expected]
    assert spaces.legal([mask]).tolist() == [expected]
    assert spaces.legal([mask] * 3, 3).tolist() == [expected] * 3


def test_a_batch_may_be_nested_as_its_space_and_a_missing_part_is_named():
    spaces = Spaces(Discrete(2), Dict(a=Discrete(2), b=Discrete(2)))
    assert spaces.legal({"a": np.eye(2), "b": None}, 2).tolist() == [[1, 0, 1, 1], [0, 1, 1, 1]]
    with pytest.raises(InputError, match=r"does not fit .* KeyError\('b'\)"):
        spaces.legal({"a": bits(1, 0)})


QUIZ = partial(Quiz, 3, mask="observation")  # an illegal action is an error


def quizzes(num_envs):
    return gym.vector.SyncVectorEnv([QUIZ] * num_envs)


@pytest.mark.parametrize(("env", "envs"), [(QUIZ, 1), (QUIZ, 4), (quizzes, 4)])
def test_a_mask_in_the_observation_is_honoured(train, env, envs):
    run = train(env, envs=envs, eval_every=2)
    assert fednpg.evaluate(run.path, env=env, sampled=True).lengths == (5,) * 10
    seen = {"observation": 0, "action_mask": bits(0, 1, 0)}
    assert {run.policy.predict(seen, deterministic=False)[0] for _ in range(20)} == {1}


def indifferent(mask_space, action_space):
    """A policy that takes the first legal option of each group, and whose task has masks."""
    spaces = Spaces(Dict(a=Box(0, 1), action_mask=mask_space), action_space, masked=True)
    network = PolicyNetwork.build(spaces, Learning(hidden=(4,)))
    normaliser = Normaliser.initial(spaces.features, will_move=False)
    return Policy(spaces, network, np.zeros(network.size, np.float32), normaliser, samples=0)


def exported(policy, file, observation, masks=None):
    fednpg.export(policy, file, action_masks=masks is not None)
    inputs = {"observation": policy.spaces.flatten(observation)}
    if masks is not None:
        inputs["action_masks"] = np.array(masks, bool)
    return np.column_stack(onnxruntime.InferenceSession(file).run(None, inputs)).tolist()


@pytest.mark.parametrize(
    "mask_space", [MultiBinary(3), Box(0, 1, (3,)), MultiDiscrete([2, 2, 2])], ids=str
)
def test_an_action_is_legal_if_both_the_observation_and_the_argument_allow_it(mask_space, tmp_path):
    policy = indifferent(mask_space, Discrete(3))
    # The last row is that of a player who waits for its turn, and there the argument decides.
    observed = np.array([[0, 1, 1], [0, 1, 1], [1, 1, 1], [0, 0, 0]])
    given = np.array([[1, 0, 1], [1, 1, 1], [0, 1, 1], [0, 1, 0]])
    batch = {"a": np.zeros((4, 1)), "action_mask": observed}
    assert policy.predict(batch, action_masks=given)[0].tolist() == [2, 1, 1, 1]
    assert exported(policy, tmp_path / "a.onnx", batch, given) == [[2], [1], [1], [1]]
    assert exported(policy, tmp_path / "a.onnx", batch) == [[1], [1], [0], [0]]

    one = {"a": [0], "action_mask": observed[0]}
    assert policy.predict(one, action_masks=given[0])[0] == 2
    with pytest.raises(InputError, match="allows no action"):
        policy.predict(one, action_masks=[1, 0, 0])


def test_a_nested_mask_in_the_observation_is_combined_by_its_keys(tmp_path):
    mask_space = Dict([("y", MultiBinary(2)), ("x", MultiBinary(3))])
    policy = indifferent(mask_space, Dict(x=Discrete(3), y=Discrete(2)))
    observation = {"a": [0], "action_mask": {"x": bits(0, 1, 1), "y": bits(1, 0)}}
    given = [1, 0, 1, 1, 1]
    assert policy.predict(observation, action_masks=given)[0] == {"x": 2, "y": 0}
    assert exported(policy, tmp_path / "a.onnx", observation, [given]) == [[2, 0]]


def test_a_mask_that_a_world_has_padded_out_of_line_is_not_combined():
    small, large = (
        Spaces(Dict(action_mask=MultiBinary(2 * size)), MultiDiscrete([size, size]))
        for size in (2, 3)
    )
    common = widest([small, large])
    padding = Padding(small, common)
    mask = bits(1, 0, 1, 1)
    observation = padding.observation({"action_mask": mask})
    combined = common.masks_for(observation, padding.legal(mask))
    assert combined.tolist() == [1, 0, 0, 1, 1, 0]
