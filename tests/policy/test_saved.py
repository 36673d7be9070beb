import pickle

import numpy as np
import pytest
import safetensors.numpy
from toys import error_on_target

import fednpg


def test_the_normaliser_travels_with_the_policy_and_is_frozen(train, tmp_path):
    run = train(env_args={"offset": 1e6}, iterations=50, gamma=0)
    alone = (run.path / "policy.safetensors").rename(tmp_path / "alone.safetensors")
    policy = fednpg.load(alone)
    policy.predict(np.zeros((100, 2)))
    assert error_on_target(policy, offset=1e6) == error_on_target(run.policy, offset=1e6) < 0.06


def test_training_can_start_from_a_saved_policy(train):
    first = train(iterations=40, gamma=0, env_args={"offset": 50})
    second = train(init_policy=str(first.path), hidden=(3, 3), env_args={"offset": 50})
    assert second.settings.hidden == (8,)
    assert second.metrics[0].return_mean > first.metrics[0].return_mean / 10
    with pytest.raises(fednpg.InputError, match="the saved policy has"):
        train("toys:Match-v0", init_policy=str(first.path))


DAMAGE = {
    "truncated": lambda data: data[:-9],
    "truncated, or is not a fednpg": lambda data: pickle.dumps({"weights": 1}),
    "is not a fednpg": lambda data: safetensors.numpy.save({"weights": np.zeros(3)}),
    "checksum": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "version 7, newer": lambda data: data.replace(b'version\\": 1', b'version\\": 7'),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_or_foreign_file_gets_a_message_that_says_so(train, message):
    path = train(iterations=1).path
    for name, read in (("policy", fednpg.load), ("checkpoint", fednpg.resume)):
        file = path / f"{name}.safetensors"
        file.write_bytes(DAMAGE[message](file.read_bytes()))
        with pytest.raises(fednpg.InputError, match=f"{name}.safetensors.*{message}"):
            read(path)


@pytest.mark.parametrize("observation", [np.zeros(3), np.zeros((4, 3)), [np.nan, 0]])
def test_predict_refuses_a_bad_observation(train, observation):
    with pytest.raises(fednpg.InputError, match="observation"):
        train(iterations=1).policy.predict(observation)
