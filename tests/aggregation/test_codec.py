import numpy as np
import pytest

from fednpg import InputError
from fednpg.aggregation import codec, quantiser
from fednpg.aggregation.layout import vectors

# The mean squared error of the Lloyd-Max quantiser on a standard Gaussian (Max, 1960).
DISTORTION = {1: 0.3634, 2: 0.1175, 3: 0.03454, 4: 0.009497}


def round_trip(vector, bits, seed=0):
    payload = quantiser.quantise(vector, bits, np.random.default_rng(seed))
    return quantiser.dequantise(payload, len(vector), bits, np.random.default_rng(seed))


@pytest.mark.parametrize("bits", [1, 3])
@pytest.mark.parametrize("length", [2, 7, 33, 100])
@pytest.mark.parametrize("spike", [False, True])
def test_it_is_unbiased(bits, length, spike):
    vector = np.eye(length)[1] if spike else np.random.default_rng(9).exponential(size=length)
    draws = np.array([round_trip(vector, bits, seed) for seed in range(600)])
    error = draws.std(axis=0) / np.sqrt(len(draws))
    assert (np.abs(draws.mean(axis=0) - vector) <= 4.5 * error + 1e-6).all()


@pytest.mark.parametrize("bits", DISTORTION)
@pytest.mark.parametrize("shape", ["gaussian", "spike", "constant"])
def test_the_relative_error_meets_its_bound(bits, shape):
    vector = {
        "gaussian": np.random.default_rng(9).normal(size=10_007),
        "spike": np.arange(10_007) == 5.0,
        "constant": np.ones(10_007),
    }[shape].astype(float)
    error = np.sum((round_trip(vector, bits) - vector) ** 2) / np.sum(vector**2)
    assert error == pytest.approx(DISTORTION[bits] / (1 - DISTORTION[bits]), rel=0.1)


@pytest.mark.parametrize("bits", range(1, 9))
def test_any_length_is_packed_to_the_bit(bits):
    for length in [*range(1, 70), 1023, 1024, 1025]:
        vector = np.random.default_rng(length).normal(size=length)
        assert len(quantiser.quantise(vector, bits, np.random.default_rng(0))) == 4 - (
            -length * bits // 8
        )
        assert round_trip(vector, bits) @ vector == pytest.approx(vector @ vector, rel=1e-4)


@pytest.mark.parametrize("length", [0, 1, 5, 100])
def test_zeros_stay_zeros(length):
    assert round_trip(np.zeros(length), 2).tolist() == [0] * length


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_scale_of_a_vector_changes_nothing(scale):
    vector = np.random.default_rng(9).normal(size=100)
    np.testing.assert_allclose(round_trip(scale * vector, 2) / scale, round_trip(vector, 2), 1e-5)


@pytest.mark.parametrize("bits", [2, 32])
def test_a_payload_of_the_wrong_length_is_refused(bits):
    coder, layout = codec.Codec(bits, 0), vectors(np.asarray, 100)
    payload = coder.encode(np.ones(100), layout, ())
    for wrong in (payload[:-1], payload + b"\0", b""):
        with pytest.raises(InputError, match=f"instead of {len(payload)}"):
            coder.decode(wrong, layout, ())
