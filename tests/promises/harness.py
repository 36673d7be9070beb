"""All that the table needs of the package's internals."""

from copy import copy
from functools import partial
from itertools import count
from random import Random

import numpy as np
from in_process import InProcess

from fednpg.aggregation import noise
from fednpg.collectors import choice
from fednpg.collectors.buffer import Buffer, Sampler, Segment
from fednpg.collectors.compiled import CompiledDriver
from fednpg.collectors.own_loop import Ordering, Recorder
from fednpg.collectors.world import Rollouts
from fednpg.envs import making
from fednpg.envs.interface import spaces_of
from fednpg.federation import messages
from fednpg.federation.cohort import Status
from fednpg.streams import Stream

_COMPILED = {}


def compile_once(monkeypatch):
    """Agents and runs with the same task share its compiled functions, which is much faster."""
    build, step = CompiledDriver.__init__, making._stepped

    def stepped(functions):
        env = step(functions)
        env.unwrapped.func_env = _COMPILED.setdefault(functions.dials, env.unwrapped.func_env)
        return env

    def share(collector, functions, *arguments):
        build(collector, functions, *arguments)
        measured, history = arguments[-2:]
        own = {name: it for name, it in vars(collector).items() if callable(it)}
        vars(collector).update(_COMPILED.setdefault((functions.dials, history, *measured), own))

    monkeypatch.setattr(CompiledDriver, "__init__", share)
    monkeypatch.setattr(making, "_stepped", stepped)


def step_in_own_loops(monkeypatch):
    """Each agent is a program that steps its own plant, as in a block of `fednpg.connect`."""

    def collector(source, env, learning, seed, agent, measured, safeguards):
        batches, seen = [], env.reset(seed=agent)[0]
        site = Recorder(spaces_of(env), batches.append, safeguards)
        site._random = np.random.default_rng([1, agent])  # a real site's is never seeded

        def fill(order):
            nonlocal seen
            site.posted = order
            while not batches:
                seen, reward, terminated, truncated, info = env.step(site.act(seen))
                site.observe(reward, seen, terminated, truncated, info)
                if terminated or truncated:
                    seen, _ = env.reset()
            ordering.take(batches.pop()())

        ordering = Ordering(fill)
        ordering.measured = measured
        return ordering

    monkeypatch.setattr(choice, "chosen_collector", collector)


def clone_briefly(monkeypatch):
    """The table's runs are short, and its rule is easy to fit."""
    monkeypatch.setattr("fednpg.collectors.demos.CONTROLLER_STEPS", 256)
    monkeypatch.setattr("fednpg.federation.cloning.STEPS", 2)
    monkeypatch.setattr("fednpg.federation.cloning.CRITIC_ITERATIONS", 1)
    monkeypatch.setattr("fednpg.federation.cloning.RAMP_ITERATIONS", 2)


def keep_own_paces(monkeypatch, slow=4, slow_steps=32):
    """At each new policy an agent takes a batch, but the slow one less, after its first."""
    choose, buffers, levels = choice.chosen_collector, {}, {}

    class Fed(Sampler):
        collect = episodes = None

        def __init__(self, collector, steps):
            self.collector, self.steps, self.draws, self.posted = collector, steps, count(), False

        def feed(self, buffer, behaviour):
            if self.posted and buffer.wanted:
                draw = next(self.draws)
                batch = self.collector.collect(behaviour, self.steps if draw else buffer.full, draw)
                buffer.add(Segment.of(batch, behaviour))

    def collector(source, env, learning, seed, agent, measured, safeguards):
        full = learning.steps_of(agent)
        fed = Fed(
            choose(source, env, learning, seed, agent, measured, safeguards),
            slow_steps if agent == slow else full,
        )
        buffers[agent] = fed, (buffer := Buffer(fed, full, 16 * full))
        buffer.report_to(lambda level: levels.update({agent: Status(level)}))
        return buffer

    def post(engine, requests):
        for agent, request in requests.items():
            fed, buffer = buffers[agent]
            fed.posted = True
            reply = engine.host.handle(agent, request)
            fed.posted = False
            out_of_sync = messages.kind(reply) is messages.OutOfSync
            levels[agent] = Status.OUT_OF_SYNC if out_of_sync else Status(buffer._level)

    monkeypatch.setattr(choice, "chosen_collector", collector)
    monkeypatch.setattr(InProcess, "statuses", lambda _: dict(levels))
    monkeypatch.setattr(InProcess, "post", post)


def seed_the_entropy(monkeypatch):
    """So that a private run's test repeats. Its draws and its noise are still new each time.

    The real sampler of noise, and that nothing follows `--seed`, are tested with the privacy.
    """
    random, generator, real = np.random.default_rng(0), Stream.generator, noise._gaussian

    def seeded(stream, seed, *indices):
        return generator(stream, int(random.integers(2**62)) if seed is None else seed, *indices)

    def gaussian(scale):
        return lambda total: np.rint(random.normal(total, scale))

    gaussian.__wrapped__ = real.__wrapped__  # for the accounting
    monkeypatch.setattr(Stream, "generator", seeded)
    monkeypatch.setattr(noise, "_gaussian", gaussian)


class Wire:
    """Between the server and its agents. It keeps what they send, and can lose a reply."""

    def __init__(self, monkeypatch):
        self.sent, self._losing, exchange = bytearray(), set(), InProcess.exchange

        def carry(engine, requests):
            replies = exchange(engine, requests)
            self.sent += b"".join(replies.values())
            lost, self._losing = self._losing, self._losing - replies.keys()
            return {agent: reply for agent, reply in replies.items() if agent not in lost}

        monkeypatch.setattr(InProcess, "exchange", carry)
        monkeypatch.setattr("secrets.randbits", Random(0).getrandbits)  # for a retry's batches

    def lose_next_reply(self, agent):
        self._losing.add(agent)


class Changed:
    """A real collector, whose batches and episodes pass through a function."""

    def __init__(self, collector, change):
        self.collector, self.change = collector, change

    def collect(self, *arguments):
        return self.change(self.collector.collect(*arguments))

    def episodes(self, *arguments):
        return map(self.change, self.collector.episodes(*arguments))

    def __copy__(self):
        return Changed(copy(self.collector), self.change)

    def __getattr__(self, name):
        return getattr(self.collector, name)


def on_batches(monkeypatch, change):
    """Every batch, or every episode, passes through `change(agent, batch)` as it is collected."""
    choose, take = choice.chosen_collector, Rollouts.take
    monkeypatch.setattr(Rollouts, "take", lambda world, agent: change(agent, take(world, agent)))

    def collector(source, env, learning, seed, agent, measured, safeguards):
        return Changed(
            choose(source, env, learning, seed, agent, measured, safeguards), partial(change, agent)
        )

    monkeypatch.setattr(choice, "chosen_collector", collector)


def set_min_sites(monkeypatch, count):
    """As if every agent had joined with this `--min-sites`."""
    monkeypatch.setattr(InProcess, "min_sites", count)
