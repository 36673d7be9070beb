"""Action masks, in each form that Gymnasium and PettingZoo give them."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from worlds import Quiz

import fednpg
from fednpg import InputError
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
