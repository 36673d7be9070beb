"""What differential privacy asks of a run, beyond the noise in its sums.

The guarantee of `--epsilon` holds only if episodes follow no seed, a reply's time tells nothing,
and so on. `privacy_of` gives the object that answers each such question, so that the code which
starts runs and sites is the same with and without noise.
"""

import math

from fednpg.aggregation import noise
from fednpg.config import Learning
from fednpg.errors import require

_UNIT = (
    "One episode of one agent, over the whole run. The two cases that cannot be told apart are "
    "that the episode counts, and that it adds zeros."
)
_COVERS = (
    "Every number that an agent sends about its episodes, and so the policy, the normaliser, the "
    "server's checkpoint and the training figures in the server's metrics."
)
_DOES_NOT_COVER = (
    "What many episodes have in common, such as a site's dynamics; the clock of a run with no "
    "sites; whether an agent fails; evaluations, and so which policy is kept as the best; a policy "
    "that the run started from; a site's own metrics and curve; the agents' states in the folder "
    "private."
)
_EPISODES = "No episode depends on an earlier one, or is played again in another batch or run."
_SECURE = (
    "The server follows the protocol of secure aggregation.",
    "Every agent in a sum was told the same settings. Sites check that by their signed keys.",
    "Where the agents are sites, their certificate authority vouches for no false site.",
)


class Privacy:
    """The privacy of a run that adds no noise, and so asks nothing.

    Attributes:
        level: The run's ε.
        description: The guarantee, in a few words.
        allows_demos: Whether the run may start from demonstrations.
        pads_reply_time: Whether a site replies at a fixed time, however long it sampled.
        shares_noise: Whether several agents each add a part of one sum's noise.
        fixed_settings: The settings that a resume could otherwise change, and now may not.
        noisy_returns: Whether the logged returns carry noise.
    """

    level = math.inf
    description = ""
    allows_demos = True
    pads_reply_time = False
    shares_noise = False
    fixed_settings: tuple[str, ...] = ()
    noisy_returns = False

    def __init__(self, learning: Learning) -> None:
        self._learning = learning

    @property
    def relied_on(self) -> int:
        """The most agents that share the noise of one sum."""
        if not self.shares_noise:
            return 1
        return noise.honest(self._learning, self._learning.agents)

    def check_installed(self) -> None:
        """Raise an `InputError` if a package that the guarantee needs is missing."""

    def episode_seed(self, seed: int | None) -> int | None:
        """Give the seed that episodes may follow, or None if they must use the system's entropy."""
        return seed

    def released_size(self, steps: float) -> float:
        """Give the size of a site's batch of `steps` steps, as far as a shared file may show it."""
        return steps

    def settings_for_given_policy(self) -> dict[str, object]:
        """Give the settings that a run must have if it starts from a trained policy."""
        return {}

    def statement(self) -> dict[str, object] | None:
        """Give the guarantee as `privacy.json` states it, or None if there is none."""
        return None


class EpisodePrivacy(Privacy):
    """(ε, δ)-differential privacy for each episode, over the whole run."""

    allows_demos = False
    pads_reply_time = True
    fixed_settings = ("secure",)  # The noise is sized for it.
    noisy_returns = True

    def __init__(self, learning: Learning, epsilon: float) -> None:
        super().__init__(learning)
        self.level = epsilon
        self.description = f"ε = {epsilon:g}"
        self.shares_noise = bool(learning.secure)

    def check_installed(self) -> None:
        require("opendp", "privacy")

    def episode_seed(self, seed: int | None) -> int | None:
        # With a seed, a resume, a second attempt or a second run would release the same episodes.
        return None

    def released_size(self, steps: float) -> float:
        # The number of steps was never released, and in some tasks it is the return.
        return self._learning.episodes or 0

    def settings_for_given_policy(self) -> dict[str, object]:
        # Nothing can check what a move of the normaliser does to a policy that relies on it.
        return {"normalise": False}

    def statement(self) -> dict[str, object]:
        return {
            "epsilon": self.level,
            "delta": noise.DELTA,
            "unit": _UNIT,
            "covers": _COVERS,
            "does_not_cover": _DOES_NOT_COVER,
            "assumptions": [_EPISODES, *self._trust()],
            "mechanism": "OpenDP's discrete Gaussian, once for each batch",
            "sensitivity": noise.SENSITIVITY,
            "noise_multiplier": noise.multiplier(self.level),
        }

    def _trust(self) -> list[str]:
        """Say on whose honesty the guarantee rests."""
        if not self.shares_noise:
            return ["No other party need be honest: each agent adds all of the noise."]
        who = "all but one agent"
        if self._learning.honest:
            who = f"{self._learning.honest} agents, or all if fewer,"
        return [f"In each sum, {who} add their part of the noise and keep it secret.", *_SECURE]


def privacy_of(learning: Learning) -> Privacy:
    """Give the privacy of a run with these settings."""
    if learning.epsilon:
        return EpisodePrivacy(learning, learning.epsilon)
    return Privacy(learning)
