"""A network from outside the package."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from brought import Linear, Spot
from checks import outcome
from gymnasium.spaces import flatten
from toys import error_on_target

import fednpg
from fednpg import InputError


@pytest.mark.parametrize("algo", ["fednpg-admm", "fednpg-cg", "fedppo"])
@pytest.mark.slow
def test_it_learns_resumes_exactly_and_loads(train, algo):
    settings = {"algo": algo, "gamma": 0, "ppo_lr": 3e-3}
    whole = train(network=Linear, iterations=24, **settings)
    half = train(network="brought:Linear", iterations=12, **settings)
    fednpg.resume(half.path, iterations=24, network=Linear, progress=False)
    assert outcome(half.path) == outcome(whole.path)
    assert error_on_target(fednpg.load(whole.path, network=Linear)) < 0.12


@pytest.mark.slow
def test_a_flax_module_trains_on_workers_and_starts_another_run(train_on_workers):
    from residual import Residual

    run = train_on_workers(network=Residual, iterations=30, gamma=0, eval_every=15)
    assert error_on_target(run.policy) < 0.12
    more = train_on_workers(network=Residual, init_policy=run.path, iterations=1, gamma=0)
    assert error_on_target(more.policy) < 0.2


def test_it_gets_each_part_of_an_observation_in_its_own_shape(train):
    class Seeing(Linear):
        def apply(self, weights, observations):
            assert {key: (it.shape[1:], it.dtype) for key, it in observations.items()} == {
                "flag": ((1,), np.float32),
                "view": ((8, 8, 2), np.float32),
            }
            return super().apply(weights, observations)

    assert train(lambda: Spot(flagged=True), network=Seeing, iterations=1).metrics[0].kl > 0


def test_no_stored_file_imports_it(train, command, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("from brought import Linear")
    monkeypatch.syspath_prepend(tmp_path)
    run = train(network="mine:Linear", iterations=1, out=tmp_path / "run")
    del sys.modules["mine"]
    for arguments in (
        ["resume", "run"],
        ["evaluate", "run"],
        ["export", "run", "--onnx=a.onnx"],
        ["train", "--config=run/config.toml"],
        ["train", "toys:Target-v0", "--init-policy=run"],
    ):
        code, _, err = command(*arguments)
        assert (code, "name it with --network" in err) == (2, True)
    assert len(fednpg.curves(run.path)) == 1
    assert "mine" not in sys.modules
    assert command("evaluate", "run", "--network=mine:Linear")[0] == 0
    with pytest.raises(InputError, match="other weights"):
        fednpg.load(run.path, network=broken(init=lambda *_: jnp.zeros(3)))


@pytest.mark.slow
def test_a_flax_module_with_a_history_exports_to_onnx(train, command):
    pytest.importorskip("jax2onnx")
    from residual import Residual

    run, random = train(network=Residual, history=2, iterations=2), np.random.default_rng(0)
    assert command("export", run.path, "--onnx=a.onnx", "--network=residual:Residual")[0] == 0
    state, seen = run.policy.predict(random.normal(size=(7, 2)))[1], random.normal(size=(7, 2))
    inputs = {"observation": seen, "state": state, "episode_start": np.arange(7) == 3}
    found = onnxruntime.InferenceSession("a.onnx").run(None, inputs)
    for ours, wanted in zip(found, run.policy.predict(**inputs), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-5)
        assert wanted.std() > 1e-3


@pytest.mark.slow
def test_a_convolution_over_part_of_a_dict_exports_to_onnx(train, tmp_path):
    pytest.importorskip("jax2onnx")
    import flax.linen as nn

    class Seeing(nn.Module):
        outputs: int

        @nn.compact
        def __call__(self, seen):
            view = nn.gelu(nn.Conv(2, (3, 3))(seen["view"])).mean(axis=1)
            both = jnp.concatenate([view.reshape(view.shape[0], -1), seen["flag"]], axis=1)
            return nn.Dense(self.outputs)(both)

    env = Spot(flagged=True)
    policy = train(lambda: Spot(flagged=True), network=Seeing, iterations=10, gamma=0).policy
    seen = [env.reset(seed=it)[0] for it in range(30)]
    session = onnxruntime.InferenceSession(fednpg.export(policy, tmp_path / "a.onnx"))
    rows = np.array([flatten(env.observation_space, it) for it in seen], float)
    (actions,) = session.run(None, {"observation": rows})
    assert actions.tolist() == [policy.predict(it)[0] for it in seen]
    assert set(actions) == {0, 1}


@pytest.mark.slow
def test_one_that_the_converter_cannot_follow_is_refused(train, tmp_path):
    pytest.importorskip("jax2onnx")

    class Calling(Linear):
        def apply(self, weights, observations):
            like = jax.ShapeDtypeStruct(observations.shape, observations.dtype)
            return super().apply(weights, jax.pure_callback(np.tanh, like, observations))

    policy = train(network=Calling, iterations=1).policy
    with pytest.raises(InputError, match="jax2onnx cannot convert"):
        fednpg.export(policy, tmp_path / "a.onnx")
    assert not (tmp_path / "a.onnx").exists()


def broken(**members):
    return type("Broken", (Linear,), members)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (broken(apply=None), r"lacks a method; give it apply\("),
        (broken(__init__=lambda self, width: None), "takes `outputs`"),
        (broken(init=lambda self, key: {}), r"write init\(self, key, observations\)"),
        (broken(init=lambda *_: {"count": jnp.zeros(1, int)}), "int32 at 'count'"),
        (broken(init=lambda *_: jnp.zeros((10**5, 10**5))), "the limits are"),
        (broken(apply=lambda _, w, x: x), r"gives \(3, 2\) .* shape \(3, 1\)"),
        (broken(apply=lambda _, w, x: np.tanh(x)), r"test_own_network.py, line .* in jax.numpy"),
        (broken(apply=lambda _, w, x: (x - x.mean(0))[:, :1]), "each row by itself"),
        ("cnn", "needs a picture"),
        ("conv", "unknown network"),
        (Linear(1), "a name or a class"),
    ],
)
def test_a_faulty_one_is_refused_in_one_line_before_training(train, tmp_path, network, message):
    with pytest.raises(InputError, match=message) as refusal:
        train(network=network, out=tmp_path / "out")
    assert "\n" not in str(refusal.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("network", [Linear, "cnn"])
def test_lean_refuses_a_network_with_no_kronecker_factors(train, network):
    with pytest.raises(InputError, match=r"Kronecker factors.*--network mlp"):
        train(Spot, network=network, algo="fednpg-lean")


@pytest.mark.slow
def test_a_network_with_an_onnx_function_exports_to_a_file_that_runs(train, tmp_path):
    @pytest.importorskip("jax2onnx").onnx_function
    def bent(values):
        return values + jnp.tanh(values)

    globals()["bent"] = bent  # where jax2onnx looks for it

    class Bent(Linear):
        def apply(self, weights, observations):
            return globals()["bent"](observations) @ weights["layer/slope"] + weights["offsets"][0]

    policy = train(network=Bent, iterations=1).policy
    session = onnxruntime.InferenceSession(fednpg.export(policy, tmp_path / "policy.onnx"))
    seen = np.array([[0.3, 7], [-0.8, 7]])
    (actions,) = session.run(None, {"observation": seen})
    np.testing.assert_allclose(actions, policy.predict(seen)[0], atol=1e-5)
