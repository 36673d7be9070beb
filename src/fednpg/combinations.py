"""Which modes go together, and with how many agents."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fednpg.config import Learning, Settings
from fednpg.errors import InputError

PRIVATE_ALGORITHM = "fednpg-lean"
PRIVATE_EPISODES = 32  # per agent and iteration, if nothing else is asked for
ROBUST_AGENTS = range(3, 1001)  # every two terms are compared


class Clash(NamedTuple):
    holds: Callable[[Learning], object]
    reason: str
    nearest: str


def lockstep(learning: Learning) -> str | None:
    """Why every iteration must wait for each site's whole batch, if it must."""
    if learning.epsilon:
        return "--epsilon sizes its noise for a fixed number of episodes from each site"
    if learning.robust:
        return "--robust would let a fast liar outweigh slow honest sites"
    return "--episodes asks each site for whole episodes" if learning.episodes else None


CLASHES = (
    Clash(
        lambda it: it.own_pace and lockstep(it),
        "--epsilon, --robust and --episodes need each site's whole batch, and so keep lockstep",
        "to leave --own-pace out",
    ),
    Clash(
        lambda it: it.robust and it.secure,
        "--robust must read each agent's terms, which secure aggregation hides",
        "--robust --no-secure, with each site joining with --min-sites 1",
    ),
    Clash(
        lambda it: it.robust and it.epsilon,
        "--robust cannot tell a lie from the noise of --epsilon",
        "one of the two alone",
    ),
    Clash(
        lambda it: it.robust and it.agents not in ROBUST_AGENTS,
        "--robust needs an honest majority, and compares every two agents",
        "3 to 1,000 agents",
    ),
    Clash(
        lambda it: it.epsilon and it.personal,
        "--personal would carry each episode into later terms, which --epsilon cannot account for",
        "--epsilon alone, and then to tune its policy at home with --init-policy",
    ),
    Clash(
        lambda it: it.epsilon and it.algo != PRIVATE_ALGORITHM,
        "--epsilon needs each episode's term to depend on that episode alone, and in this "
        "algorithm it depends on the whole batch",
        f"--algo {PRIVATE_ALGORITHM}",
    ),
    Clash(
        lambda it: it.epsilon and it.critic,
        "--epsilon takes no critic: an own one would carry an episode into later terms, and the "
        "shared one's exchanges would each need their own noise",
        "to leave --critic out",
    ),
    Clash(
        lambda it: it.epsilon and not it.episodes,
        "--epsilon protects whole episodes, and a batch of steps cuts them",
        f"--episodes {PRIVATE_EPISODES} in place of --steps",
    ),
    Clash(
        lambda it: it.epsilon and it.info,
        "--epsilon has no share of its budget for --info",
        "to give --info to fednpg evaluate",
    ),
    Clash(
        lambda it: it.epsilon and getattr(it, "demos", ()),
        "--epsilon has no share of its budget for --demos",
        "--init-policy, with a policy that was cloned from logs which need no protection",
    ),
)


def byzantine(learning: Learning) -> int:
    """f, how many of a run's agents may lie: fewer than a third, or one of three."""
    return max(1, (learning.agents - 1) // 3) if learning.robust else 0


def smallest_cohort(learning: Learning) -> int:
    """With fewer agents in an iteration, the honest ones might not be a majority."""
    return 2 * byzantine(learning) + 1


def cohort_size(settings: Settings) -> int:
    """How many agents an iteration draws. In any part of them, a third or more might be liars."""
    return settings.agents if settings.robust else settings.drawn


def overruled(settings: Settings) -> Iterator[str]:
    """A warning for each setting that gives way to robustness."""
    if settings.drawn < cohort_size(settings):
        yield "--robust draws every agent, whatever --participation says"
    if (settings.min_agents or settings.agents) < (least := smallest_cohort(settings)):
        yield f"--robust never goes on with fewer than {least} agents, whatever --min-agents says"


def quorum(settings: Settings, otherwise: int) -> int:
    """An engine's minimum. `otherwise` is its default for a run that is not robust."""
    # The liars must not stop a robust run by leaving.
    default = settings.agents - byzantine(settings) if settings.robust else otherwise
    return max(settings.min_agents or default, smallest_cohort(settings))


def check_combination(learning: Learning) -> None:
    for clash in CLASHES:
        if clash.holds(learning):
            raise InputError(f"{clash.reason}; the nearest that works is {clash.nearest}")


def check_world(settings: Settings, alike: bool) -> None:
    """For a PettingZoo world. `alike` is whether all agents name it, with the same arguments."""
    clashes = {
        "is the environment of all agents, so give one ENV and no agent_env_args": not alike,
        "carries one player's episode into the others', which --epsilon cannot account for": (
            settings.epsilon
        ),
        "has one clock for all players, so leave --own-pace out": settings.own_pace,
        "is stepped in one copy, so leave --envs out": settings.envs > 1,
        "runs in one process, which Ray cannot spread; use --engine local": settings.engine
        == "ray",
    }
    for reason in filter(clashes.get, clashes):
        raise InputError(f"a PettingZoo world {reason}")
