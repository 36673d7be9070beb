"""Masked sums, with no federation around them."""

import numpy as np
import pytest

from fednpg import AgentError, InputError
from fednpg.aggregation import roll
from fednpg.aggregation.base import Garbled, Identity, Round
from fednpg.aggregation.layout import Layout, Slot
from fednpg.aggregation.masked import Masked

LAYOUT = Layout(lambda *it: it, (Slot(None, 32), Slot(3, 64), Slot(500), Slot(0), Slot(7)))
AT = Round(1, 0)


class Circle:
    def __init__(self, agents, bits=32, identity=None):
        self.masked, self.attempt = Masked(bits, 0, agents), 0
        self.sealers = [self.masked.sealer(at, identity or Identity()) for at in range(agents)]
        self.cards = list(enumerate(it.introduce() for it in self.sealers))
        assert all(it.meet(self.cards) for it in self.sealers)

    def roll(self, members):
        self.attempt += 1
        return roll.pack(self.attempt, members, len(self.sealers))

    def total(self, terms, first=bytes, second=bytes):
        """`first` and `second` may change the last agent's parts."""
        called, last = self.roll(range(len(terms))), len(terms) - 1
        assert all(it.begin(called) for it in self.sealers[: len(terms)])
        self.sealed = [
            it.seal(term, LAYOUT, AT) for it, term in zip(self.sealers, terms, strict=False)
        ]

        def changed(parts, change):
            return dict(enumerate(parts)) | {last: change(parts[last])}

        def follow_up(steps):
            return changed([it.rest(steps) for it in self.sealed], second)

        payloads = changed([it.payload for it in self.sealed], first)
        return self.masked.total(payloads, LAYOUT, AT, lambda *_: None, follow_up)


def term(random, scale=1.0):
    return tuple(scale * random.standard_t(3, size=slot.length) for slot in LAYOUT.slots)


@pytest.mark.parametrize("agents", [1, 2, 5])
@pytest.mark.parametrize("bits", [32, 8, 3, 1])
def test_totals_equal_the_plain_ones_to_within_the_grid_across_twenty_decades(agents, bits):
    circle, random = Circle(agents, bits), np.random.default_rng(0)
    for decade in range(-10, 11, 2):
        terms = [term(random, 10.0 ** (decade - 3 * (at == 1))) for at in range(agents)]
        total, plain = circle.total(terms).sum, [sum(it) for it in zip(*terms, strict=True)]
        assert total[0] == pytest.approx(plain[0], rel=1e-14, abs=agents * 2.0**-64)
        np.testing.assert_allclose(total[1], plain[1], rtol=1e-12)
        size = np.linalg.norm([it[2] for it in terms])
        assert (
            np.linalg.norm(total[2] - plain[2]) < {32: 1e-7, 8: 0.01, 3: 0.3, 1: 0.7}[bits] * size
        )
        counted = sum(it.counted()[2].astype(float) for it in circle.sealed)
        np.testing.assert_allclose(counted, total[2], atol=1e-6 * size)


def test_agents_whose_terms_are_all_at_their_largest_do_not_overflow():
    circle, ones = Circle(8), tuple(0 * it - 7 for it in term(np.random.default_rng(0)))
    np.testing.assert_allclose(circle.total([ones] * 8).sum[2], -56, rtol=1e-7)
    zeros = tuple(0 * it for it in ones)
    assert not circle.total([zeros] * 8).sum[2].any()


def test_rounding_is_unbiased():
    vectors = term(np.random.default_rng(0))
    errors = []
    for seed in range(200):
        circle = Circle(1, bits=1)
        object.__setattr__(circle.masked, "seed", seed)
        errors.append(circle.total([vectors]).sum[2] - vectors[2])
    assert np.std(np.mean(errors, axis=0)) < 1.2 * np.std(errors) / np.sqrt(200)


@pytest.mark.parametrize("slot", [0, 1, 2])
@pytest.mark.parametrize("value", [1e40, np.inf, np.nan])
def test_a_number_that_does_not_fit_is_an_error(slot, value):
    huge = list(term(np.random.default_rng(0)))
    huge[slot] = huge[slot] * 0 + value
    with pytest.raises(AgentError, match="not finite, or is beyond"):
        Circle(2).total([tuple(huge)] * 2)


def test_a_grid_that_is_too_fine_is_refused_and_none_is_served_twice():
    circle = Circle(2)
    circle.total([term(np.random.default_rng(0))] * 2)
    with pytest.raises(InputError, match="does not have"):
        circle.sealed[0].rest(np.ones(2, "<f4").tobytes())
    sealed = circle.sealers[0].seal(term(np.random.default_rng(0)), LAYOUT, AT)
    with pytest.raises(InputError, match="too fine"):
        sealed.rest(np.full(2, 1e-12, "<f4").tobytes())


@pytest.mark.parametrize("bits", [32, 3])
@pytest.mark.parametrize("part", ["first", "second"])
def test_any_changed_byte_is_noticed_and_a_wrong_size_is_named(bits, part):
    circle, random = Circle(3, bits), np.random.default_rng(0)
    for at in range(0, 140, 7):

        def flipped(data, at=at):
            return data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :]

        with pytest.raises(Garbled):
            circle.total([term(random)] * 3, **{part: flipped})
    assert list(circle.total([term(random)] * 3, **{part: lambda it: it[1:]}).refused) == [2]


def test_an_attempt_gets_masks_once_and_only_among_agents_that_were_met():
    circle = Circle(3)
    sealer, called = circle.sealers[0], circle.roll([0, 1])
    assert [sealer.begin(called), sealer.begin(called)] == [True, False]
    with pytest.raises(InputError, match="before any cohort"):
        sealer.seal(term(np.random.default_rng(0)), LAYOUT, AT)
    assert not sealer.begin(circle.roll([1, 2]))
    sealer.introduce()
    assert not sealer.begin(circle.roll([0, 1]))


def test_an_agent_checks_the_size_of_each_sum_itself():
    identity = Identity()
    identity.min_sites = 3
    circle = Circle(4, identity=identity)
    with pytest.raises(InputError, match="over 2 sites, under this site's --min-sites of 3"):
        circle.sealers[0].begin(circle.roll([0, 3]))
    circle.sealers[0].meet([(2, circle.cards[1][1])])
    with pytest.raises(InputError, match="one site twice"):
        circle.sealers[0].begin(circle.roll([0, 1, 2]))
