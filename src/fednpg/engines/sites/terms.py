"""The terms on which a site takes part."""

from pydantic import BaseModel, Field

from fednpg.config import MAX_AGENTS, MAX_STEPS
from fednpg.engines.sites.wire import Hello, Welcome


class Terms(BaseModel, frozen=True):
    """What a site's owner decides, whatever the server asks."""

    min_steps: int = Field(64, ge=2, le=MAX_STEPS)
    min_sites: int = Field(2, ge=1, le=MAX_AGENTS)
    seed: int | None = Field(None, ge=0)  # None keeps its episodes and actions secret
    info: tuple[str, ...] = ()  # the entries of `info` that it reports, if the server logs them
    patience: float = Field(3600, ge=0)  # seconds


def breach(hello: Hello, welcome: Welcome) -> str | None:
    """How the server's plan goes against the site's terms, if it does."""
    learning = welcome.learning
    if not learning.episodes and (steps := learning.steps_of(welcome.agent)) < hello.min_steps:
        return (
            f"the server asks for batches of {steps} steps, under this site's --min-steps of "
            f"{hello.min_steps}; a report on so few steps would give them away"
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
