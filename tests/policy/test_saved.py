import pickle

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from toys import Target, error_on_target

import fednpg
from fednpg.collectors.base import Behaviour
from fednpg.collectors.choice import single_collector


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


def test_with_no_normaliser_large_observations_stay_apart(train, command):
    class Bright(Target):
        def observe(self):
            self.x = self.np_random.choice([-1, 1])
            return np.array([49.0 if self.x < 0 else 255.0, 0.0])

    run = train(Bright, normalise=False, activation="relu", iterations=1)
    policy, rows = fednpg.load(run.path), np.array([[49.0, 0], [255.0, 0]])
    assert policy.normaliser(rows).tolist() == rows.tolist()
    batch = single_collector(Bright(), 0, 0).collect(
        Behaviour(policy.network, policy.parameters, policy.normaliser), 999, 1
    )
    means = [batch.choices[batch.observations[:, 0] == it].mean() for it in rows[:, 0]]
    np.testing.assert_allclose(
        means, policy.network.outputs(policy.parameters, rows)[:, 0], atol=0.1
    )
    command("export", run.path, "--onnx=policy.onnx")
    (exported,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": rows})
    np.testing.assert_allclose(exported, policy.predict(rows)[0], atol=1e-5)


DAMAGE = {
    "truncated": lambda data: data[:-9],
    "truncated, or is not a fednpg": lambda data: pickle.dumps({"weights": 1}),
    "is not a fednpg": lambda data: safetensors.numpy.save({"weights": np.zeros(3)}),
    "checksum": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "is damaged": lambda data: data.replace(b"tanh", b"relu"),
    "damaged: its checksum": lambda data: data.replace(b'"F32"', b'"I32"'),
    "version 7, newer": lambda data: data.replace(b'version\\": 4', b'version\\": 7'),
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
