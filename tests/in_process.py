"""An engine with no processes, for tests that are about the protocol and not the transport."""

from fednpg.engines.host import Failure, Host
from fednpg.engines.pool import WorkerPool


class InProcess(WorkerPool):
    def __init__(self, settings, sources):
        super().__init__(settings, sources)
        self.host = Host()

    def call(self, method, arguments, seconds):
        results = {agent: self.host.call(method, agent, it) for agent, it in arguments.items()}
        for agent, result in results.items():
            if isinstance(result, Failure):
                raise result.error(agent)
        return results

    def stop_workers(self):
        pass
