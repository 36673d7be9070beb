"""The terms on which a site takes part."""

import math
from typing import Any

from pydantic import BaseModel, Field, SkipValidation

from fednpg.algorithms.catalogue import ALGORITHMS
from fednpg.config import MAX_AGENTS, MAX_STEPS, NETWORKS, Learning, validated
from fednpg.engines.sites.wire import Hello, Welcome
from fednpg.errors import InputError
from fednpg.importing import Named, class_name
from fednpg.presets import with_classes


class Terms(BaseModel, frozen=True):
    """What a site's owner decides, whatever the server asks."""

    min_steps: int = Field(64, ge=2, le=MAX_STEPS)
    min_sites: int = Field(2, ge=1, le=MAX_AGENTS)
    max_epsilon: float | None = Field(None, gt=0, allow_inf_nan=False)
    seed: int | None = Field(None, ge=0)  # None keeps its episodes and actions secret
    info: tuple[str, ...] = ()  # the entries of `info` that it reports, if the server logs them
    patience: float = Field(3600, ge=0)  # seconds
    # The classes that it has named itself. It runs no other, but for ours.
    algo: SkipValidation[str | None] = None
    network: SkipValidation[str | None] = None

    @classmethod
    def of(cls, algo: str | type | None, network: str | type | None, **limits: Any) -> "Terms":
        """It imports what the owner names."""
        given = {
            key: it for key, it in {"algo": algo, "network": network}.items() if it is not None
        }
        classes = {key: it for key, it in with_classes(given).items() if key in given}
        return validated(cls, limits | classes)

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


def breach(hello: Hello, welcome: Welcome) -> str | None:
    """How the server's plan goes against the site's terms, if it does."""
    learning = welcome.learning
    if not learning.episodes and (steps := learning.steps_of(welcome.agent)) < hello.min_steps:
        return (
            f"the server asks for batches of {steps} steps, under this site's --min-steps of "
            f"{hello.min_steps}; a report on so few steps would give them away"
        )
    if hello.max_epsilon and not (learning.epsilon or math.inf) <= hello.max_epsilon:
        has = f"has --epsilon {learning.epsilon:g}" if learning.epsilon else "adds no noise"
        return f"the server's run {has}, and this site's --max-epsilon is {hello.max_epsilon:g}"
    if hello.min_sites > 1 and learning.robust:
        return (
            "the server runs with --robust, and would read this site's terms; "
            "to consent to that, join with --min-sites 1"
        )
    if hello.min_sites > 1 and not learning.secure:
        return (
            "the server runs with --no-secure, and would read this site's terms; "
            "to allow that, join with --min-sites 1"
        )
    if welcome.least < hello.min_sites:
        return (
            f"the server would take a sum over as few sites as {welcome.least}, under this site's "
            f"--min-sites of {hello.min_sites}; lower that, or have the server raise --min-agents"
        )
    return None
