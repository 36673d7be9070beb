"""The conditions on which a site takes part."""

import math
from typing import Self

from pydantic import Field, SkipValidation

from fednpg.aggregation.privacy import privacy_of
from fednpg.algorithms.catalogue import ALGORITHMS
from fednpg.config import NETWORKS, REPLY_AFTER, Learning, Settings, validated
from fednpg.engines.grpc.wire import Limits, Welcome
from fednpg.errors import InputError
from fednpg.importing import Named, class_name
from fednpg.presets import with_classes


class Conditions(Limits, frozen=True):
    """What a site's owner decides, whatever the server asks."""

    seed: int | None = Field(None, ge=0)  # None keeps its episodes and actions secret
    info: tuple[str, ...] = ()  # the entries of `info` that it reports, if the server logs them
    reply_after: float = Field(REPLY_AFTER, gt=0, le=1e6)  # seconds, under ε
    patience: float = Field(3600, ge=0)  # seconds
    # The classes that it has named itself. It runs no other, but for ours.
    algo: SkipValidation[str | None] = None
    network: SkipValidation[str | None] = None

    @classmethod
    def of(cls, algo: str | type | None, network: str | type | None, **rest: object) -> Self:
        """It imports what the owner names."""
        given = {key: it for key, it in (("algo", algo), ("network", network)) if it is not None}
        classes = {key: it for key, it in with_classes(given).items() if key in given}
        info = validated(Settings, {"info": rest.get("info", ())}).info
        return validated(cls, rest | classes | {"info": info})

    def with_own_code(self, learning: Learning) -> Learning:
        """The server's settings, with the site's own classes for those that they name."""
        own = {}
        for key, ours in (("algo", ALGORITHMS), ("network", NETWORKS)):
            asked, held = getattr(learning, key) or "mlp", getattr(self, key)
            if held is None and asked not in ours:
                raise InputError(
                    f"the server's {key} is {asked!r}, and no server makes a site import "
                    f"anything; if you have that code and trust it, name it with --{key}"
                )
            alike = (asked in ours) != isinstance(held, Named)
            if held is not None and not (alike and class_name(asked) == class_name(held)):
                raise InputError(f"the server's {key} is {asked!r}, but this site's is {held}")
            own[key] = held or asked
        return learning.model_copy(update=own)


def smallest_sum(site: Limits, learning: Learning) -> int:
    """Where h sites share the noise, a sum of only h would rely on every one of them."""
    relied = privacy_of(learning).relied_on if learning.honest and not site.honest else 1
    return max(site.min_sites, relied + 1 if relied > 1 else 1)


def consent(sites: int) -> str:
    """What a site gives up in a sum over so few sites, and how it agrees to that."""
    risks = {
        1: ", so the server reads the site's terms",
        2: ", so each of the two can work out the other's terms",
    }
    return (
        f"a sum is over as few sites as {sites}{risks.get(sites, '')}; to consent, each site must "
        f"join with --min-sites {sites}, or give connect() min_sites={sites}"
    )


def breach(site: Limits, welcome: Welcome) -> str | None:
    """How the server's plan goes against the site's conditions, if it does."""
    learning = welcome.learning
    privacy = privacy_of(learning)
    if not learning.episodes and (steps := learning.steps_of(welcome.agent)) < site.min_steps:
        return (
            f"the server asks for batches of {steps} steps, under this site's --min-steps of "
            f"{site.min_steps}; a report on so few steps would give them away"
        )
    if site.demos and not privacy.allows_demos:
        return "the server runs with --epsilon, which cannot cover logs; join without --demos"
    if site.max_epsilon and privacy.level > site.max_epsilon:
        has = f"has --epsilon {privacy.level:g}" if privacy.level < math.inf else "adds no noise"
        return f"the server's run {has}, and this site's --max-epsilon is {site.max_epsilon:g}"
    if site.min_sites > 1 and (learning.robust or not learning.secure):
        return (
            f"the server runs with {'--robust' if learning.robust else '--no-secure'}, and would "
            "read this site's terms; to consent to that, join with --min-sites 1"
        )
    if welcome.least < site.min_sites:
        return (
            f"this site has --min-sites of {site.min_sites}, but {consent(welcome.least)}. "
            "Or have the server take more sites, and raise any --min-agents"
        )
    relied = privacy_of(learning).relied_on
    if relied > (site.honest or relied) or welcome.least < smallest_sum(site, learning):
        allowed = f"{site.honest}" if site.honest else f"all but one of {welcome.least}"
        return (
            f"the server's ε relies on the noise of {relied} sites of a sum, and this site relies "
            f"on {allowed}; have the server lower --honest, or join with --honest {relied}"
        )
    return None
