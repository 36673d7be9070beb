"""What a site agrees to, and what all sites must be told alike."""

import pytest

from fednpg import InputError
from fednpg.config import Learning
from fednpg.engines.grpc import wire
from fednpg.engines.grpc.conditions import Conditions, breach, smallest_sum

PRIVATE = {"epsilon": 1, "episodes": 32}


def welcome(least=4, agent=0, run="one", **settings):
    learning = Learning(**{"agents": 4, "secure": True} | settings)
    return wire.Welcome(run=run, agent=agent, learning=learning, size=9, least=least)


@pytest.mark.parametrize(
    ("server", "site", "why"),
    [
        ({}, {}, None),
        ({"secure": False}, {}, "--no-secure, and would read this site's terms"),
        ({"secure": False}, {"min_sites": 1}, None),
        ({"least": 1}, {}, "as few sites as 1"),
        ({}, {"max_epsilon": 1}, "adds no noise"),
        (PRIVATE, {"max_epsilon": 0.5}, "has --epsilon 1"),
        ({"least": 2}, {}, "each site must join with --min-sites 2"),
        (PRIVATE | {"least": 2}, {"min_sites": 2}, None),
        (PRIVATE | {"honest": 3}, {}, None),
        (PRIVATE | {"honest": 4}, {}, "relies on all but one of 4"),
        (PRIVATE | {"honest": 9}, {}, "join with --honest 4"),
        (PRIVATE | {"honest": 3, "least": 3}, {}, "relies on all but one of 3"),
        (PRIVATE | {"honest": 4}, {"honest": 4}, None),
        (PRIVATE, {"honest": 2}, "noise of 3 sites of a sum, and this site relies on 2"),
        (PRIVATE | {"honest": 1}, {"honest": 1}, None),
        (PRIVATE | {"secure": False}, {"honest": 1, "min_sites": 1}, None),
    ],
)
def test_a_site_agrees_only_to_a_plan_within_its_conditions(server, site, why):
    found = breach(Conditions(**site), welcome(**server))
    assert why in found if why else found is None


def test_every_sum_must_have_a_site_more_than_share_its_noise():
    learning = welcome(honest=3, **PRIVATE).learning
    assert [smallest_sum(Conditions(honest=it), learning) for it in (None, 3)] == [4, 3]


def test_the_digest_covers_all_but_a_sites_place_and_the_quorum():
    assert welcome().digest() == welcome(agent=1, least=2).digest()
    others = welcome(**PRIVATE), welcome(honest=2), welcome(run="two")
    assert len({it.digest() for it in (welcome(), *others)}) == 4


def test_a_greeting_is_refused_at_the_frame_that_passes_8_mib():
    assembler = wire.Assembler(wire.MAX_GREETING_BYTES)
    *allowed, ninth, _ = wire.frames(bytes(10 << 20))
    assert [assembler.add(it) for it in allowed] == [None] * 8
    with pytest.raises(InputError, match="larger than the limit"):
        assembler.add(ninth)
