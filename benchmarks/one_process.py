"""A run whose server and agents share this process, since starting workers would cost more."""

import cloudpickle

from fednpg.engines.host import EnvRequest, Guarding, Host
from fednpg.envs.making import Source
from fednpg.federation.dry_run import Direct
from fednpg.federation.server import Server
from fednpg.federation.spec import Spec
from fednpg.presets import resolve, with_defaults
from fednpg.runs.checkpoint import personal_policies


class Federation(Direct):
    """It takes the steps that `fednpg.train` would. Only the first `present` agents take part."""

    def __init__(self, factories, preset=None, /, **asked):
        settings = resolve(asked | {"agents": len(factories)}, None, preset)
        self.host = Host()
        self.present = len(factories)
        checks = []
        for agent, factory in enumerate(factories):
            source = cloudpickle.dumps(Source(factory, {}))
            checks.append(self.host.open(agent, EnvRequest(source, settings.seed)))
            if checks[0].players:  # a world is opened once for all
                break
        spaces = checks[0].spaces
        self.settings = with_defaults(settings, max(check.discount for check in checks), spaces)
        for agent in range(len(factories)):
            self.host.guard(agent, Guarding(settings.limits_of(agent)))
            self.host.start(agent, (self.settings.learning, {}))
        super().__init__(list(self.host._agents.values()))
        self.server = Server(self.settings, Spec(self.settings.learning, spaces), self)
        self.outcomes = []

    def available(self):
        return list(range(self.present))

    def trained(self, iterations=None):
        for _ in range(iterations or self.settings.iterations):
            self.outcomes.append(self.server.iterate())
        return self

    def standings(self):
        return [self.host.standing(agent, None) for agent in self.available()]

    def policy(self, agent):
        """The agent's own policy in a personal run, and otherwise the common one."""
        common = self.server.policy()
        saved = {agent: self.host.save(agent, (common.iterations + 1,) * 2)}
        return personal_policies(common, saved).get(agent, common)
