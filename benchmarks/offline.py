"""Compare directions on recorded batches, with no training: gain per unit of KL, and bytes.

    python benchmarks/offline.py HalfCheetah-v5 Walker2d-v5

A run of fednpg-admm with 16 agents is recorded for a few windows of iterations. Each candidate gets
the batches of the first 8, through the real codec. Its direction y is scored by gᵀy / sqrt(yᵀHy) on
the batches of the other 8. The recorded θ does not follow the candidate, so a direction is never
used up. That flatters momentum, which is therefore judged by training alone.
"""

import sys
from dataclasses import replace

import gymnasium as gym
import numpy as np
from tables import write_table

from fednpg.algorithms.base import Reply
from fednpg.curvature.problem import LocalProblem
from fednpg.experience.survey import Survey
from fednpg.federation.agent import Agent
from fednpg.federation.exchange import Transport
from fednpg.federation.protocol import Protocol
from fednpg.federation.server import Server
from fednpg.policy.spaces import Spaces
from fednpg.presets import resolve

AGENTS = 8
WINDOWS = [range(start, start + 15) for start in (20, 50, 80)]
WARM_UP = 5  # iterations of a window that only fill a candidate's state
LEAN = {"algo": "fednpg-lean", "momentum": 0}
CANDIDATES = {
    "fednpg-cg": {"algo": "fednpg-cg"},
    "fednpg-admm": {},
    "fednpg-admm, 1 bit": {"bits": 1},
    "plain gradient": {"algo": "fednpg-cg", "cg_steps": 1},
    "lean, all coordinates, 32 bits": LEAN | {"coordinates": 1, "bits": 32},
    "lean, 32 bits": LEAN | {"bits": 32},
    "lean, 1 bit on three times the coordinates": LEAN | {"coordinates": 0.24, "bits": 1},
    "lean, 2 bits on 1.5 times the coordinates": LEAN | {"coordinates": 0.12, "bits": 2},
    "lean, damping 0.001": LEAN | {"damping": 0.001},
    "lean, damping 0.1": LEAN | {"damping": 0.1},
    "lean": LEAN,
}


class Direct(Transport):
    def __init__(self, agents):
        self.agents = agents

    def available(self):
        return list(range(len(self.agents)))

    def exchange(self, requests):
        return {agent: self.agents[agent].handle(request) for agent, request in requests.items()}


def record(env, spaces):
    """Each recorded iteration's shared state and problems."""
    settings = resolve({"seed": 100, "agents": 2 * AGENTS})
    settings = settings.settled(Survey.of(gym.make(env)).discount)
    protocol = Protocol(settings.learning, spaces)
    agents = [
        Agent(index, gym.make(env), protocol, settings.seed) for index in range(settings.agents)
    ]
    server, recorded = Server(settings, protocol, Direct(agents)), {}
    for iteration in range(1, WINDOWS[-1].stop):
        shared = server.shared
        server.iterate()
        if any(iteration in window for window in WINDOWS):
            recorded[iteration] = shared, [agent.problem for agent in agents]
    return recorded


def held_out(shared, problems):
    samples = (
        np.concatenate([getattr(problem, name) for problem in problems[AGENTS:]])
        for name in ("inputs", "choices", "advantages")
    )
    return LocalProblem(problems[0].network, shared.parameters, *samples)


def directions(protocol, recorded, window):
    """A candidate's direction in each iteration of a window, and the bytes that one agent moves."""
    algorithm, carried = protocol.algorithm, protocol.initial.carried
    states = [algorithm.initial_agent_state()] * protocol.learning.agents
    ledger = algorithm.initial_server_state()
    for number, iteration in enumerate(window, 1):
        shared, problems = recorded[iteration]
        shared, replies, moved = replace(shared, iteration=number, carried=carried), [], []
        for agent, problem in enumerate(problems[:AGENTS]):
            states[agent], message = algorithm.contribute(states[agent], shared, problem, agent)
            payload = protocol.encode(message, number, 0, agent)
            message = protocol.decode(payload, algorithm.uplink(number), number, 0, agent)
            replies.append(Reply(agent, len(problem.inputs), message))

        def ask(vector, problems=problems[:AGENTS], moved=moved):
            moved.append(2 * protocol.payload_size(protocol.vector))
            products = [protocol.vector.kind(algorithm.answer(it, vector)) for it in problems]
            return [Reply(agent, 1, product) for agent, product in enumerate(products)]

        down = protocol.encode(algorithm.combine(ledger, shared, replies, ask).broadcast, number)
        broadcast, direction, carried = protocol.received(shared, down)
        ledger = algorithm.record(ledger, replies, broadcast)
        states = [algorithm.settle(states[it.agent], it.message, broadcast) for it in replies]
        if number > WARM_UP:
            yield iteration, direction, len(payload) + len(down) + sum(moved)


def compare(recorded, spaces, candidates):
    tests = {iteration: held_out(*it) for iteration, it in recorded.items()}
    for name, settings in candidates.items():
        protocol, gains, sizes = Protocol(resolve(settings).learning, spaces), [], []
        for window in WINDOWS:
            for iteration, direction, size in directions(protocol, recorded, window):
                test = tests[iteration]
                length = np.sqrt(direction @ test.fisher(direction))
                gains.append(test.gradient @ direction / length)
                sizes.append(size)
        yield {
            "direction": name,
            "gain": round(float(np.mean(gains)), 4),
            "standard_error": round(float(np.std(gains) / np.sqrt(len(gains))), 4),
            "bits_per_parameter": round(8 * np.mean(sizes) / protocol.network.size, 2),
        }


def main():
    rows = []
    for env in sys.argv[1:]:
        with gym.make(env) as task:
            spaces = Spaces(task.observation_space, task.action_space)
        rows += [{"env": env} | row for row in compare(record(env, spaces), spaces, CANDIDATES)]
    write_table("offline", rows)


if __name__ == "__main__":
    main()
