"""Whether the batches of agents on this machine fit in its memory."""

from fednpg.config import Settings
from fednpg.engines.process_setup import cores, memory
from fednpg.errors import InputError
from fednpg.policy.network import PolicyNetwork


def check_memory(settings: Settings, network: PolicyNetwork | None = None) -> None:
    """By a low estimate. With no network, it is for the smallest task that there can be."""
    sizes = [settings.episodes or settings.steps_of(it) for it in range(settings.agents)]
    row, work = 50.0, 0  # the bytes that a step holds, and that a worker needs for one
    if network is not None:
        row += network.features.pixels + 4 * (network.features.width + 2 * network.width)
        work = 8 * network.breadth
    if settings.critic == "shared":
        row += 8 * sum(settings.critic_hidden) / settings.thinning
    workers = min(settings.workers or cores(), settings.agents)
    if (needed := sum(sizes) * row + workers * max(sizes) * work) > memory():
        raise InputError(
            f"the batches would take {needed / 1e9:,.1f} GB or more, and this machine has "
            f"{memory() / 1e9:,.1f} GB; lower --steps or --agents"
        )
