"""The conditions on which a site takes part in a run, and whether a server's plan meets them.

A site checks the plan for itself, and leaves if it must. The server runs the same checks, so that
it can tell its own user why.
"""

import math
from collections.abc import Collection
from typing import Self

from pydantic import Field, SkipValidation

from fednpg.aggregation.privacy import privacy_of
from fednpg.algorithms.catalogue import ALGORITHMS
from fednpg.config import NETWORKS, REPLY_AFTER, Learning, Settings, validated
from fednpg.engines.grpc.wire import Limits, Welcome
from fednpg.errors import InputError
from fednpg.importing import Named, class_name
from fednpg.presets import with_classes

# What a site gives up in a sum over so few sites.
_RISKS = {
    1: ", so the server reads the site's terms",
    2: ", so each of the two can work out the other's terms",
}


class Conditions(Limits, frozen=True):
    """What a site's owner decides, whatever the server asks. The server is told only the `Limits`.

    Attributes:
        seed: The seed of the site's episodes and actions. None keeps them secret.
        info: The entries of `info` that the site reports, if the server logs them.
        reply_after: Under ε, the fixed number of seconds after which the site reports on a batch.
        patience: The seconds for which the site dials a server that is down.
        algo: The algorithm that the owner has named, if any.
        network: The network that the owner has named, if any. A site runs no algorithm or network
            but these two and fednpg's own.
    """

    seed: int | None = Field(None, ge=0)
    info: tuple[str, ...] = ()
    reply_after: float = Field(REPLY_AFTER, gt=0, le=1e6)
    patience: float = Field(3600, ge=0)
    algo: SkipValidation[str | None] = None
    network: SkipValidation[str | None] = None

    @classmethod
    def of(cls, algo: str | type | None, network: str | type | None, **rest: object) -> Self:
        """Check the owner's conditions, and import the algorithm and network that they name."""
        named = {"algo": algo, "network": network}
        given = {setting: name for setting, name in named.items() if name is not None}
        imported = with_classes(given)
        classes = {setting: imported[setting] for setting in given}
        info = validated(Settings, {"info": rest.get("info", ())}).info
        return validated(cls, rest | classes | {"info": info})

    def with_own_code(self, learning: Learning) -> Learning:
        """Return the server's settings, with the site's own copy of each class that they name.

        Raise `InputError` if the server and the site's owner have not named the same classes.
        """
        algo = _agreed_class("algo", learning.algo, self.algo, ALGORITHMS)
        network = _agreed_class("network", learning.network or "mlp", self.network, NETWORKS)
        return learning.model_copy(update={"algo": algo, "network": network})


def _agreed_class(setting: str, asked: str, own: str | None, built_in: Collection[str]) -> str:
    """Return a site's value of `algo` or `network`, given the server's and its owner's own."""
    if own is None:
        if asked not in built_in:
            raise InputError(
                f"the server's {setting} is {asked!r}, and no server makes a site import "
                f"anything; if you have that code and trust it, name it with --{setting}"
            )
        return asked
    asked_is_users = asked not in built_in
    own_is_users = isinstance(own, Named)
    if asked_is_users != own_is_users or class_name(asked) != class_name(own):
        raise InputError(f"the server's {setting} is {asked!r}, but this site's is {own}")
    return own


def smallest_sum(site: Limits, learning: Learning) -> int:
    """Return the fewest sites that a sum must be over, for this site to add to it.

    Where the server has h sites share the noise of ε, a sum of only h would rely on every one of
    them. So a site that has not set `honest` itself insists on one more.
    """
    if learning.honest and not site.honest:
        relied_on = privacy_of(learning).relied_on
        if relied_on > 1:
            return max(site.min_sites, relied_on + 1)
    return site.min_sites


def how_to_consent(sites: int) -> str:
    """Say what a site gives up in a sum over so few sites, and how it can agree to that."""
    return (
        f"a sum is over as few sites as {sites}{_RISKS.get(sites, '')}; to consent, each site must "
        f"join with --min-sites {sites}, or give connect() min_sites={sites}"
    )


def breach(site: Limits, welcome: Welcome) -> str | None:
    """Say how the server's plan goes against a site's conditions, or return None if it does not."""
    return (
        _breach_of_batch_size(site, welcome)
        or _breach_of_epsilon(site, welcome.learning)
        or _breach_of_sum_size(site, welcome)
        or _breach_of_shared_noise(site, welcome)
    )


def _breach_of_batch_size(site: Limits, welcome: Welcome) -> str | None:
    if welcome.learning.episodes:
        return None  # A batch of whole episodes has no set number of steps.
    steps = welcome.learning.steps_of(welcome.agent)
    if steps < site.min_steps:
        return (
            f"the server asks for batches of {steps} steps, under this site's --min-steps of "
            f"{site.min_steps}; a report on so few steps would give them away"
        )
    return None


def _breach_of_epsilon(site: Limits, learning: Learning) -> str | None:
    privacy = privacy_of(learning)
    if site.demos and not privacy.allows_demos:
        return "the server runs with --epsilon, which cannot cover logs; join without --demos"
    if site.max_epsilon and privacy.level > site.max_epsilon:
        has = f"has --epsilon {privacy.level:g}" if privacy.level < math.inf else "adds no noise"
        return f"the server's run {has}, and this site's --max-epsilon is {site.max_epsilon:g}"
    return None


def _breach_of_sum_size(site: Limits, welcome: Welcome) -> str | None:
    learning = welcome.learning
    server_reads_terms = learning.robust or not learning.secure
    if server_reads_terms and site.min_sites > 1:
        flag = "--robust" if learning.robust else "--no-secure"
        return (
            f"the server runs with {flag}, and would read this site's terms; to consent to that, "
            "join with --min-sites 1"
        )
    if welcome.least < site.min_sites:
        return (
            f"this site has --min-sites of {site.min_sites}, but {how_to_consent(welcome.least)}. "
            "Or have the server take more sites, and raise any --min-agents"
        )
    return None


def _breach_of_shared_noise(site: Limits, welcome: Welcome) -> str | None:
    relied_on = privacy_of(welcome.learning).relied_on
    relies_on_too_many = site.honest is not None and relied_on > site.honest
    sum_is_too_small = welcome.least < smallest_sum(site, welcome.learning)
    if relies_on_too_many or sum_is_too_small:
        allowed = site.honest or f"all but one of {welcome.least}"
        return (
            f"the server's ε relies on the noise of {relied_on} sites of a sum, and this site "
            f"relies on {allowed}; have the server lower --honest, or join with "
            f"--honest {relied_on}"
        )
    return None
