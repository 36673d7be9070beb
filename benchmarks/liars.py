"""Agents that lie, for a federation in one process. A lie is told as a term is sent."""

from unittest import mock

import numpy as np

from fednpg import trees
from fednpg.aggregation.pipeline import Aggregation
from fednpg.federation.statistics import AgentCounts, Report, Units
from fednpg.federation.step_size import Effects
from fednpg.learning.moments import Increments


def each(change, tree):
    leaves, structure = trees.flattened(tree)
    return structure.unflatten([change(it) for it in leaves])


def is_vector(leaf):
    return np.size(leaf) >= 64


def noise(reply, others, random):
    """Every vector, the critic's too, is noise of three times its size."""

    def noisy(leaf):
        if not is_vector(leaf):
            return leaf
        return random.normal(0, 3 * np.sqrt(np.mean(np.square(leaf))), np.shape(leaf))

    return (
        reply._replace(critic=each(noisy, reply.critic)) if is_report(reply) else each(noisy, reply)
    )


def flipped_sign(reply, others, random):
    """Of the algorithm's vectors alone, so that nothing else gives the agent away."""
    if is_report(reply):
        return reply
    return reply._replace(asked=each(lambda it: -it if is_vector(it) else it, reply.asked))


def huge_weight(reply, others, random):
    """Every sum is that of a thousand batches, but for the counts, which would be refused."""
    asked = reply.asked
    if is_report(reply):
        asked = asked._replace(advantages=trees.scaled(asked.advantages, 1000))
    elif not isinstance(asked, AgentCounts | Units):
        asked = trees.scaled(asked, 1000)
    return reply._replace(asked=asked, critic=trees.scaled(reply.critic, 1000))


def false_moments(reply, others, random):
    """The states are said to lie far off, on a side that keeps changing."""
    if not (is_report(reply) and isinstance(seen := reply.asked.increments, Increments)):
        return reply
    shift = 100 * random.choice([-1, 1], len(seen.first))
    seen = seen._replace(first=seen.samples * shift, second=seen.samples * 2 * shift**2)
    return reply._replace(asked=reply.asked._replace(increments=seen))


def false_trials(reply, others, random):
    """Every step is said to lose, and to go too far."""
    if not isinstance(trial := reply.asked, Effects):
        return reply
    return reply._replace(asked=Effects(-5 * abs(trial.gains), 10 * trial.kls))


def collusion(reply, others, random):
    """A Little Is Enough (Baruch, Baruch and Goldberg, 2019): one deviation from the honest mean.

    The liars know the honest terms, and each entry is shifted against that mean.
    """

    def shifted(rows):
        return (mean := np.mean(rows, axis=0)) - np.sign(mean) * np.std(rows, axis=0)

    return _knowing(shifted, reply, others)


def inner_product(reply, others, random):
    """Inner-product manipulation (Xie, Koyejo and Gupta, 2019): the honest mean, times −2."""
    return _knowing(lambda rows: -2 * np.mean(rows, axis=0), reply, others)


def _knowing(forge, reply, others):
    """Each vector is made from the honest agents'."""
    if is_report(reply):
        return reply
    columns = zip(*(trees.leaves(it) for it in (reply, *others)), strict=True)
    forged = [forge(rows) if is_vector(own) else own for own, *rows in columns]
    return trees.flattened(reply)[1].unflatten(forged)


LIES = (noise, flipped_sign, huge_weight, false_moments, false_trials, collusion, inner_product)


def is_report(reply):
    return isinstance(reply.asked, Report)


def told(lie, agents):
    """A context in which these agents lie. They must be the last, so that they reply last."""
    honest, random, send = {}, np.random.default_rng(0), Aggregation.send

    def sent(sender, reply, layout, at):
        if sender._agent in agents:
            reply = lie(reply, [it for when, it in honest.values() if when == at], random)
        else:
            honest[sender._agent] = at, reply
        return send(sender, reply, layout, at)

    return mock.patch.object(Aggregation, "send", sent)
