"""Which modes go together, and with how many agents."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fednpg.config import NO_DEMOS, Learning, Settings
from fednpg.errors import InputError

PRIVATE_ALGORITHM = "fednpg-lean"
PRIVATE_EPISODES = 32  # per agent and iteration, if nothing else is asked for
ROBUST_AGENTS = range(3, 1001)  # every two terms are compared
ONE_PLANT = (
    "a fallback guards one plant, and --envs steps several at once; leave --envs out, or give "
    "--fallback none"
)


class Clash(NamedTuple):
    """Settings that do not go together: a test for them, and the words of the refusal."""

    holds: Callable[[Learning], object]
    reason: str
    nearest: str  # the nearest settings that work


def lockstep(learning: Learning) -> str | None:
    """Return why every iteration must wait for each site's whole batch, or None if it need not."""
    if learning.epsilon:
        return "--epsilon sizes its noise for a fixed number of episodes from each site"
    if learning.robust:
        return "--robust would let a fast liar outweigh slow honest sites"
    if learning.episodes:
        return "--episodes asks each site for whole episodes"
    if learning.local_steps > 1:
        return "--local-steps asks each site for its own run of batches"
    return None


def _asks_for_fallback(run: Learning) -> bool:
    return any(name != NO_DEMOS for name in getattr(run, "fallback", ()))


CLASHES = (
    Clash(
        holds=lambda run: run.own_pace and lockstep(run),
        reason="--epsilon, --robust, --episodes and --local-steps need each site's whole batch, "
        "and so keep lockstep",
        nearest="to leave --own-pace out",
    ),
    Clash(
        holds=lambda run: run.robust and run.secure,
        reason="--robust must read each agent's terms, which secure aggregation hides",
        nearest="--robust --no-secure, with each site joining with --min-sites 1",
    ),
    Clash(
        holds=lambda run: run.robust and run.epsilon,
        reason="--robust cannot tell a lie from the noise of --epsilon",
        nearest="one of the two alone",
    ),
    Clash(
        holds=lambda run: run.robust and run.agents not in ROBUST_AGENTS,
        reason="--robust needs an honest majority, and compares every two agents",
        nearest="3 to 1,000 agents",
    ),
    Clash(
        holds=lambda run: run.epsilon and run.replay,
        reason="--replay would carry each episode into later terms, which --epsilon cannot "
        "account for",
        nearest="one of the two alone",
    ),
    Clash(
        holds=lambda run: run.local_steps > 1 and run.epsilon,
        reason="--local-steps would carry each episode into later ones, which --epsilon cannot "
        "account for",
        nearest="one of the two alone",
    ),
    Clash(
        holds=lambda run: run.local_steps > 1 and run.replay,
        reason="--local-steps needs a fresh batch for each step, and --replay learns from stored "
        "ones",
        nearest="--replay with a larger --steps, which also talks less often",
    ),
    Clash(
        holds=lambda run: run.local_steps > 1 and run.personal,
        reason="--personal moves an agent's code by the federation's step, and under --local-steps "
        "no batch is drawn where that step begins",
        nearest="one of the two alone",
    ),
    Clash(
        holds=lambda run: run.local_steps > 1 and getattr(run, "delta_schedule", None),
        reason="under --local-steps the agents size their own steps, and no function is sent",
        nearest="no function as delta",
    ),
    Clash(
        holds=lambda run: run.epsilon and run.personal,
        reason="--personal would carry each episode into later terms, which --epsilon cannot "
        "account for",
        nearest="--epsilon alone, and then to tune its policy at home with --init-policy",
    ),
    Clash(
        holds=lambda run: run.epsilon and run.algo != PRIVATE_ALGORITHM,
        reason="--epsilon needs each episode's term to depend on that episode alone, and in this "
        "algorithm it depends on the whole batch",
        nearest=f"--algo {PRIVATE_ALGORITHM}",
    ),
    Clash(
        holds=lambda run: run.epsilon and run.critic,
        reason="--epsilon takes no critic: an own one would carry an episode into later terms, "
        "and the shared one's exchanges would each need their own noise",
        nearest="to leave --critic out",
    ),
    Clash(
        holds=lambda run: run.epsilon and not run.episodes,
        reason="--epsilon protects whole episodes, and a batch of steps cuts them",
        nearest=f"--episodes {PRIVATE_EPISODES} in place of --steps",
    ),
    Clash(
        holds=lambda run: run.epsilon and run.info,
        reason="--epsilon has no share of its budget for --info",
        nearest="to give --info to fednpg evaluate",
    ),
    Clash(
        holds=lambda run: run.epsilon and getattr(run, "demos", ()),
        reason="--epsilon has no share of its budget for --demos",
        nearest="--init-policy, with a policy that was cloned from logs which need no protection",
    ),
    Clash(
        holds=lambda run: run.epsilon and getattr(run, "limit", ()),
        reason="--limit would carry each episode's cost into later terms, which --epsilon cannot "
        "account for",
        nearest="to take a fixed price on the cost off the reward",
    ),
    Clash(
        holds=lambda run: run.epsilon and _asks_for_fallback(run),
        reason="a fallback lets each episode decide on later ones, which --epsilon cannot "
        "account for",
        nearest="--fallback none",
    ),
    Clash(
        holds=lambda run: run.envs > 1 and _asks_for_fallback(run),
        reason="a fallback guards one plant, and --envs steps several at once",
        nearest="one of the two alone",
    ),
)


def byzantine(learning: Learning) -> int:
    """Return f, how many of a run's agents may lie: fewer than a third, or one of three."""
    if not learning.robust:
        return 0
    return max(1, (learning.agents - 1) // 3)


def smallest_cohort(learning: Learning) -> int:
    """Return the fewest agents in an iteration among whom the honest ones are surely a majority."""
    return 2 * byzantine(learning) + 1


def cohort_size(settings: Settings) -> int:
    """Return how many agents an iteration draws.

    A robust run draws them all, since in any part of them a third or more might be liars.
    """
    return settings.agents if settings.robust else settings.drawn


def overruled(settings: Settings) -> Iterator[str]:
    """Yield a warning for each setting that gives way to robustness."""
    if settings.drawn < cohort_size(settings):
        yield "--robust draws every agent, whatever --participation says"
    least = smallest_cohort(settings)
    if (settings.min_agents or settings.agents) < least:
        yield f"--robust never goes on with fewer than {least} agents, whatever --min-agents says"


def quorum(settings: Settings, otherwise: int) -> int:
    """Return the fewest agents with which an engine goes on.

    `otherwise` is the engine's default for a run that is not robust.
    """
    # The liars must not stop a robust run by leaving.
    default = settings.agents - byzantine(settings) if settings.robust else otherwise
    return max(settings.min_agents or default, smallest_cohort(settings))


def check_combination(learning: Learning) -> None:
    """Raise `InputError` for the first clash among the settings."""
    for clash in CLASHES:
        if clash.holds(learning):
            raise InputError(f"{clash.reason}; the nearest that works is {clash.nearest}")


def check_world(settings: Settings, alike: bool) -> None:
    """Raise `InputError` if the settings do not suit a PettingZoo world.

    `alike` is whether all agents name the same world, with the same arguments.
    """
    if not alike:
        reason = "is the environment of all agents, so give one ENV and no agent_env_args"
    elif settings.epsilon:
        reason = "carries one player's episode into the others', which --epsilon cannot account for"
    elif settings.own_pace:
        reason = "has one clock for all players, so leave --own-pace out"
    elif len({tuple(settings.limits_of(agent)) for agent in range(settings.agents)}) > 1:
        reason = "records the same costs for all players, so none of its limits may be inf"
    elif settings.local_steps > 1:
        reason = "has all players act together, so none can take --local-steps by itself"
    elif settings.envs > 1:
        reason = "is stepped in one copy, so leave --envs out"
    elif settings.engine == "ray":
        reason = "runs in one process, which Ray cannot spread; use --engine local"
    else:
        return
    raise InputError(f"a PettingZoo world {reason}")
