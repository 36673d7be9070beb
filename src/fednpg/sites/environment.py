"""The environment of a site that `join` runs: how it is made, sampled and closed."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from threading import Thread

from fednpg.aggregation.privacy import privacy_of
from fednpg.collectors.base import Collector
from fednpg.collectors.choice import chosen_collector
from fednpg.collectors.demos import demonstrated, of_site
from fednpg.collectors.fallback import NO_SAFEGUARDS, Safeguards
from fednpg.collectors.logs import Logs
from fednpg.config import Learning
from fednpg.engines.pool import CLOSE_SECONDS
from fednpg.envs.checking import EnvCheck, checked_env
from fednpg.envs.interface import spaces_of
from fednpg.envs.making import Source
from fednpg.envs.naming import Env
from fednpg.errors import InputError
from fednpg.limits import Limits
from fednpg.sites.site import explained
from fednpg.sites.stepper import Stepped, Stepper

log = logging.getLogger(__name__)


class SiteEnvironment:
    """A site's environment, and each collector that is made on it.

    Args:
        source: What makes the environment, and explains its errors.
        seed: The site's seed, or None to keep its episodes secret.
    """

    def __init__(self, source: Source, seed: int | None) -> None:
        self._source = source
        self._seed = seed
        self._to_close = ExitStack()
        self.stepper = Stepper(source.explain)
        self.safeguards = NO_SAFEGUARDS

    def open(self) -> EnvCheck:
        """Make the environment and return its check. This comes before any other use."""
        check = self._make()
        if check.players:
            raise InputError("a site is one agent, and a PettingZoo world has one for each player")
        if check.fault:
            log.warning("%s", check.fault)
        return check

    def guard(self, limits: Limits, fallback: str) -> None:
        """Take the site's limits, and load the controller that its entry of `fallback` names."""
        self.safeguards = Safeguards.in_env(self._env, limits, fallback)

    def logs(self, demos: object, columns: object, has_policy: bool) -> Logs | None:
        """Return the logs of `demos`. A controller is run in the environment to make them."""
        opened = of_site(demos, spaces_of(self._env), has_policy, columns, self._env)
        with explained("the controller", self._source.explain):
            return demonstrated(opened, self._env, self._seed, 0, self.safeguards.fallback)

    def sampler(self, learning: Learning, agent: int, measured: Sequence[str | None]) -> Stepped:
        """Make a collector on the environment's thread, for use from the site's thread."""
        collector = self.stepper.call(lambda: self._new_collector(learning, agent, measured))
        return Stepped(self.stepper, collector)

    def close(self) -> None:
        """Close the environment and every collector, the latest first."""
        self._to_close.close()

    def _make(self) -> EnvCheck:
        with explained("cannot make the environment", self._source.explain):
            env = self._source.make(self._seed)
            self._to_close.callback(_close_quietly, env)
        with explained("cannot reset the environment", self._source.explain):
            self._env, check = checked_env(env, self._seed, 0)
        return check

    def _new_collector(
        self, learning: Learning, agent: int, measured: Sequence[str | None]
    ) -> Collector:
        self.stepper.feeding = None
        if privacy_of(learning).episode_seed(self._seed) != self._seed:
            # A private run's episodes must be secret, and this environment has seen the seed.
            self.close()
            self._seed = None
            self._make()
        collector = chosen_collector(
            self._source, self._env, learning, self._seed, agent, measured, self.safeguards
        )
        self._to_close.callback(_close_quietly, collector)
        return collector


def _close_quietly(env: Env | Collector) -> None:
    """Close `env`, and ignore an error or a hang, since how the run ended matters more."""

    def close() -> None:
        with suppress(BaseException):
            env.close()

    closing = Thread(target=close, daemon=True)
    closing.start()
    closing.join(CLOSE_SECONDS)
