"""The choice of what was left unset, once the federation's tasks are known."""

from fednpg.algorithms.catalogue import kind_of
from fednpg.config import MAX_KRONECKER_WIDTH, Settings
from fednpg.policy.features import has_pictures
from fednpg.policy.spaces import Spaces


def settled(settings: Settings, discount: float, spaces: Spaces, served: bool = False) -> Settings:
    """`discount` is what suits the tasks."""
    kind = kind_of(settings.algo)
    frugal = not settings.episodes and min(settings.steps) >= kind.own_critic_steps
    too_wide = max((spaces.features, *settings.critic_hidden)) > MAX_KRONECKER_WIDTH
    unset = {
        "gamma": discount,
        "gae_lambda": 0.97 if spaces.action_map.groups else 0.95,
        "critic": None if settings.epsilon else "own" if frugal or too_wide else "shared",
        "network": "cnn" if has_pictures(spaces.observation) and not kind.needs_layers else "mlp",
        "secure": served and not settings.robust,
    }
    return settings.model_copy(
        update={name: value for name, value in unset.items() if getattr(settings, name) is None}
    )
