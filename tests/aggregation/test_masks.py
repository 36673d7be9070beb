"""Secure sums, with no federation around them."""

import numpy as np
import pytest

from fednpg import AgentError, InputError
from fednpg.aggregation.base import CorruptSum, Exchange, Participants
from fednpg.aggregation.layout import Layout, Slot
from fednpg.aggregation.masks import Identity
from fednpg.aggregation.modular import Grid
from fednpg.aggregation.pipeline import Aggregation
from fednpg.config import Learning

LAYOUT = Layout(lambda *it: it, (Slot(None, 32), Slot(3, 64), Slot(500), Slot(0), Slot(7)))
AT = Exchange(1, 0)


class Circle:
    def __init__(self, agents, bits=32, identity=None, seed=0, guessing=False):
        learning, self.attempt = Learning(agents=agents, bits=bits, seed=seed, secure=True), 0
        self.learning, self.guessing, self.follow_ups = learning, guessing, 0
        self.server = Aggregation(learning)
        self.agents = [Aggregation(learning, at, identity) for at in range(agents)]
        self.keys = list(enumerate(it.keys.new_key() for it in self.agents))
        assert all(it.keys.add_peers(self.keys) for it in self.agents)

    def listed(self, members, threshold=9):
        self.attempt += 1
        self.server = Aggregation(self.learning, guesses=self.server.guesses() * self.guessing)
        return Participants(self.attempt, threshold, members, self.server.guesses()).pack()

    def total(self, terms, first=bytes, second=bytes, digest=b""):
        """`first` and `second` may change the last agent's parts, and `digest` is its state's."""
        listed, last = self.listed(range(len(terms))), len(terms) - 1
        for at, agent in enumerate(self.agents[: len(terms)]):
            assert agent.keys.begin(listed, digest * (at == last))
        self.sent = [
            it.send(term, LAYOUT, AT) for it, term in zip(self.agents, terms, strict=False)
        ]

        def changed(parts, change):
            return dict(enumerate(parts)) | {last: change(parts[last])}

        def follow_up(steps):
            self.follow_ups += 1
            return changed([it.rest(steps) for it in self.sent], second)

        payloads = changed([it.payload for it in self.sent], first)
        return self.server.total(payloads, LAYOUT, AT, lambda *_: None, follow_up)


def term(random, scale=1.0):
    return tuple(scale * random.standard_t(3, size=slot.length) for slot in LAYOUT.slots)


@pytest.mark.parametrize("agents", [1, 2, 5])
@pytest.mark.parametrize("bits", [32, 16, 8, 3, 1])
def test_totals_equal_the_plain_ones_to_within_the_grid_across_twenty_decades(agents, bits):
    circle, random = Circle(agents, bits, guessing=True), np.random.default_rng(0)
    for decade in (*range(-10, 11, 4), 10, -10, -10, 10, 9, 0, 0):
        terms = [term(random, 10.0 ** (decade - 3 * (at == 1))) for at in range(agents)]
        total, plain = circle.total(terms).sum, [sum(it) for it in zip(*terms, strict=True)]
        assert total[0] == pytest.approx(plain[0], rel=1e-14, abs=agents * 2.0**-64)
        np.testing.assert_allclose(total[1], plain[1], rtol=1e-12)
        size = np.linalg.norm([it[2] for it in terms])
        error = {32: 1e-5, 16: 2e-3, 8: 0.02, 3: 0.3, 1: 0.7}[bits]
        assert np.linalg.norm(total[2] - plain[2]) < error * size
        counted = sum(it.rounded()[2].astype(float) for it in circle.sent)
        np.testing.assert_allclose(counted, total[2], atol=1e-6 * size)


@pytest.mark.parametrize("bits", [32, 16, 3])
def test_only_a_vector_whose_size_jumps_takes_a_second_part(bits):
    circle, terms = Circle(3, bits, guessing=True), [term(np.random.default_rng(0))] * 3
    asked = []
    for scale in (1, 2, 1, 0, 1, 1e4, 1e4, 1):
        circle.total([tuple(scale * it for it in one) for one in terms])
        asked.append(circle.follow_ups - sum(asked))
    assert asked == [1, 0, 0, 0, 0, 1, 0, 1]


def test_a_term_that_overflows_its_guess_is_still_in_the_first_total():
    """Were it left out or clipped, the gap between the two totals would be that agent's term."""
    grid, steps = Grid.of(3, 3, 2), np.array([5.0, 1e6 + 3, -1e18])
    exact = [round(it) % 2**grid.width for it in steps]
    assert (grid.codes(steps) % 2**grid.width).tolist() == exact


def test_guesses_that_cannot_be_read_are_refused():
    (agent,) = Circle(1).agents
    assert agent.keys.begin(Participants(1, 9, [0], b"odd").pack(), b"")
    with pytest.raises(InputError, match="guesses"):
        agent.send(term(np.random.default_rng(0)), LAYOUT, AT)


def test_agents_whose_terms_are_all_at_their_largest_do_not_overflow():
    circle, ones = Circle(8), tuple(0 * it - 7 for it in term(np.random.default_rng(0)))
    np.testing.assert_allclose(circle.total([ones] * 8).sum[2], -56, rtol=1e-7)
    zeros = tuple(0 * it for it in ones)
    assert not circle.total([zeros] * 8).sum[2].any()


def test_rounding_is_unbiased():
    vectors = term(np.random.default_rng(0))
    errors = []
    for seed in range(200):
        circle = Circle(1, bits=1, seed=seed)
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
        circle.sent[0].rest(np.ones(2, "<f4").tobytes())
    sent = circle.agents[0].send(term(np.random.default_rng(0)), LAYOUT, AT)
    with pytest.raises(InputError, match="too fine"):
        sent.rest(np.full(2, 1e-12, "<f4").tobytes())


@pytest.mark.parametrize("bits", [32, 3])
@pytest.mark.parametrize("part", ["first", "second"])
def test_any_changed_byte_is_noticed_and_a_wrong_size_is_named(bits, part):
    circle, random = Circle(3, bits, guessing=part == "first"), np.random.default_rng(0)
    circle.total([vectors := term(random)] * 3)
    for at in range(0, 420, 21):

        def flipped(data, at=at):
            return data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :]

        with pytest.raises(CorruptSum):
            circle.total([vectors] * 3, **{part: flipped})
    assert list(circle.total([term(random)] * 3, **{part: lambda it: it[1:]}).refused) == [2]


def test_an_agent_that_was_given_another_policy_makes_the_sum_rubbish():
    with pytest.raises(CorruptSum):
        Circle(3).total([term(np.random.default_rng(0))] * 3, digest=b"another")


def test_an_attempt_gets_masks_once_and_only_among_agents_whose_keys_it_has():
    circle = Circle(3)
    keys, listed = circle.agents[0].keys, circle.listed([0, 1])
    assert [keys.begin(listed, b""), keys.begin(listed, b"")] == [True, False]
    with pytest.raises(InputError, match="before any list"):
        circle.agents[0].send(term(np.random.default_rng(0)), LAYOUT, AT)
    assert not keys.begin(circle.listed([1, 2]), b"")
    keys.new_key()
    assert not keys.begin(circle.listed([0, 1]), b"")


def test_an_agent_checks_the_size_of_each_sum_itself():
    identity = Identity()
    identity.min_sites = 3
    circle = Circle(4, identity=identity)
    keys = circle.agents[0].keys
    for listed in (circle.listed([0, 3]), circle.listed([0, 1, 3], threshold=2)):
        with pytest.raises(InputError, match="over 2 sites, under this site's --min-sites of 3"):
            keys.begin(listed, b"")
    keys.add_peers([(2, circle.keys[1][1])])
    with pytest.raises(InputError, match="one site twice"):
        keys.begin(circle.listed([0, 1, 2]), b"")
