"""The choice of what was left unset, once the federation's tasks are known."""

import math

from fednpg.algorithms.catalogue import kind_of
from fednpg.config import MAX_KRONECKER_WIDTH, Settings
from fednpg.policy.features import has_pictures
from fednpg.policy.spaces import ActionMap, Spaces


def settled(settings: Settings, discount: float, spaces: Spaces, served: bool = False) -> Settings:
    """`discount` is what suits the tasks."""
    kind = kind_of(settings.algo)
    frugal = not settings.episodes and min(settings.steps) >= kind.own_critic_steps
    too_wide = max((spaces.features, *settings.critic_hidden)) > MAX_KRONECKER_WIDTH
    unset = {
        "gamma": discount,
        **_for_actions(spaces.action_map),
        "critic": None if settings.epsilon else "own" if frugal or too_wide else "shared",
        "network": "cnn" if has_pictures(spaces.observation) and not kind.needs_layers else "mlp",
        "secure": served and not settings.robust,
    }
    return settings.model_copy(
        update={name: value for name, value in unset.items() if getattr(settings, name) is None}
    )


def _for_actions(actions: ActionMap) -> dict[str, float]:
    """Each continuous action adds its own noise to a return, and its own share to a step's KL."""
    draws = actions.outputs - sum(actions.groups)
    return {
        # The noise's length is then about 1, however many actions share it.
        "log_std": round(min(max(-math.log(draws or 1) / 2, -1), -0.5), 2),
        "delta": min(max(draws / 80, 0.05 if actions.groups else 0.025), 0.1),
        "gae_lambda": 0.97 if draws < 4 else 0.95,
    }
