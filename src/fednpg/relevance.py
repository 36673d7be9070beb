"""Which settings have no effect on a run, so that none is ignored in silence."""

from fednpg.algorithms.catalogue import idle_options, kind_of
from fednpg.algorithms.private_lean import PrivateLean
from fednpg.config import NETWORKS, Settings

_OF_OWN_CRITICS = ("critic_lr", "critic_epochs", "critic_batch", "critic_memory")
_OF_RAY = ("ray_address", "ray_cpus", "ray_gpus")
OF_OWN_AGENTS = ("engine", "workers", "eval_every", "eval_episodes", "wrapper", *_OF_RAY)


def unused(settings: Settings, served: bool = False, discrete: bool = False) -> dict[str, str]:
    """Each such setting, and the circumstance that makes it so."""
    cases = {
        f"with {settings.algo}": (*idle_options(settings), *kind_of(settings.algo).ignores),
        "with a network of your own": settings.network not in (None, *NETWORKS) and ("hidden",),
        "on a server": served and (*OF_OWN_AGENTS, "env_args", "agent_env_args"),
        "on the local engine": not served
        and settings.engine == "local"
        and (*_OF_RAY, "min_agents"),
        "with epsilon": bool(settings.epsilon) and (*PrivateLean.ignores, *_OF_OWN_CRITICS, "bits"),
        "without both epsilon and masks": not (settings.epsilon and settings.secure)
        and ("honest",),
        "with a shared critic": settings.critic == "shared" and _OF_OWN_CRITICS,
        "with episodes": settings.episodes and ("steps",),
        "without eval_every": not settings.eval_every and ("eval_episodes",),
        "with init_policy": settings.init_policy and ("hidden", "activation", "squash", "log_std"),
        "with discrete actions": discrete and ("squash", "log_std", "std_rate"),
    }
    return {name: why for why, names in reversed(cases.items()) for name in names or ()}
