"""Which settings have no effect on a run, so that none is ignored in silence."""

from fednpg.config import Settings

_NATURAL = ("fednpg-admm", "fednpg-lean", "fednpg", "fednpg-cg")
OF_ALGORITHMS = {  # the settings that only some algorithms use
    **dict.fromkeys(("rho", "mean_gradient"), ("fednpg-admm",)),
    "cg_steps": ("fednpg-admm", "fednpg", "fednpg-cg"),
    **dict.fromkeys(("coordinates", "momentum"), ("fednpg-lean",)),
    **dict.fromkeys(("ppo_lr", "ppo_epochs", "ppo_batch", "ppo_clip"), ("fedppo",)),
    **dict.fromkeys(("damping", "std_rate", "delta", "delta_halflife"), _NATURAL),
    **dict.fromkeys(("true_curvature", "line_search"), _NATURAL),
}
_OF_OWN_CRITICS = ("critic_lr", "critic_epochs", "critic_batch", "critic_memory")
_OF_RAY = ("ray_address", "ray_cpus", "ray_gpus")
OF_OWN_AGENTS = ("engine", "workers", "eval_every", "eval_episodes", "wrapper", *_OF_RAY)


def unused(settings: Settings, served: bool = False, discrete: bool = False) -> dict[str, str]:
    """Each such setting, and the circumstance that makes it so."""
    cases = {
        f"with {settings.algo}": [
            name for name, users in OF_ALGORITHMS.items() if settings.algo not in users
        ],
        "on a server": served and (*OF_OWN_AGENTS, "env_args", "agent_env_args"),
        "on the local engine": not served
        and settings.engine == "local"
        and (*_OF_RAY, "min_agents"),
        "with a shared critic": settings.critic == "shared" and _OF_OWN_CRITICS,
        "with episodes": settings.episodes and ("steps",),
        "without eval_every": not settings.eval_every and ("eval_episodes",),
        "with init_policy": settings.init_policy and ("hidden", "activation", "squash", "log_std"),
        "with discrete actions": discrete and ("squash", "log_std", "std_rate"),
    }
    return {name: why for why, names in reversed(cases.items()) for name in names or ()}
