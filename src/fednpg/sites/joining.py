"""The call by which a Gymnasium environment takes part in a federation, as a site."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Thread

from threadpoolctl import threadpool_limits

from fednpg.aggregation.privacy import privacy_of
from fednpg.collectors.base import Collector
from fednpg.collectors.demos import demonstrated, is_file, of_site
from fednpg.config import MIN_SITES, REPLY_AFTER, Learning, Settings, validated
from fednpg.engines.pool import CLOSE_SECONDS
from fednpg.envs.checking import EnvCheck, checked_env
from fednpg.envs.making import sources
from fednpg.envs.naming import Env, EnvLike
from fednpg.errors import InputError, require
from fednpg.importing import imported
from fednpg.sites.record import Joined, site_record
from fednpg.storage.files import absolute

_log = logging.getLogger(__name__)


def join(
    address: str,
    env: EnvLike,
    *,
    certs: str | Path,
    out: str | Path | None = None,
    env_args: Mapping[str, object] | None = None,
    env_python: str | Path | None = None,
    timeout: float = 300,
    wrapper: object = (),
    info: str | Sequence[str] = (),
    algo: str | type | None = None,
    network: str | type | None = None,
    demos: object = None,
    seed: int | None = None,
    min_steps: int = 64,
    min_sites: int = MIN_SITES,
    max_epsilon: float | None = None,
    honest: int | None = None,
    reply_after: float = REPLY_AFTER,
    log: str | Path | None = None,
    patience: float = 3600,
    ended: Callable[[Joined], None] | None = None,
) -> Joined:
    """Take part in a federation as one site, until its run has finished.

    Args:
        address: The server, as HOST:PORT.
        env: A Gymnasium id, a factory or its module:function. It runs in this process,
            unless `env_python` is given.
        certs: This site's folder of certificates.
        out: The site's folder, for the latest policy and the site's own metrics.
        env_args, env_python, wrapper: As for `train`.
        timeout: With `env_python`, the seconds that one step may take.
        info: The entries of `info` that the site reports if the server logs them.
        algo, network: The site's copy of each, if the federation's is not one of ours.
        demos: This site's logs or controller, as one agent's in `train`. They stay here.
        seed: Makes the site repeatable, so whoever knows or guesses it can replay the site.
            It has no effect under `epsilon`.
        min_steps: The smallest batch to report on.
        min_sites: The smallest sum to add to. With 2, the other site can work out this site's
            terms, and with 1 the server may read them.
        max_epsilon: Take part only in a run whose `epsilon` is this or less.
        honest: Under `epsilon`, the most sites of a sum, with this one, on whose noise it relies.
            Unset: all but one.
        reply_after: Under `epsilon`, the seconds that the site has for its episodes. It replies
            just then, so that the time tells nothing of them.
        log: A file that gets a JSON line for each message sent.
        patience: Seconds to keep dialling a server that is down.
        ended: Called with the result, even if an error or Ctrl-C ends the site.
    """
    require("fednpg.sites.site", "sites")
    from fednpg.collectors.choice import chosen_collector
    from fednpg.engines.grpc import credentials, wire
    from fednpg.engines.grpc.conditions import Conditions
    from fednpg.sites import site
    from fednpg.sites.stepper import Stepped, Stepper

    wire.split_address(address)
    # The simulator runs in this process, and may change the working folder at any time.
    certs, out, log = absolute(certs), out and absolute(out), log and absolute(log)
    if isinstance(demos, str | Path) and is_file(str(demos)):
        demos = absolute(demos)
    own = {"env_args": dict(env_args or {}), "env_python": env_python, "wrapper": wrapper}
    limits = {"min_steps": min_steps, "min_sites": min_sites, "max_epsilon": max_epsilon}
    limits |= {"honest": honest, "reply_after": reply_after, "patience": patience}
    seed = None if max_epsilon else seed
    ours = Conditions.of(algo, network, seed=seed, info=info, **limits)
    identity = credentials.Credentials.read(certs)
    if isinstance(env, str) and ":" in env and not env_python:
        imported(env, may_move=True)
    (source,) = sources(validated(Settings, own | {"agents": 1, "timeout": timeout}), env)
    with ExitStack() as stack:
        environments = stack.enter_context(ExitStack())

        def make() -> tuple[Env, EnvCheck]:
            with site.explained("cannot make the environment", source.explain):
                environments.callback(_close, new := source.make(seed))
            with site.explained("cannot reset the environment", source.explain):
                return checked_env(new, seed, 0)

        made, check = make()
        if check.players:
            raise InputError("a site is one agent, and a PettingZoo world has one for each player")
        if check.fault:
            _log.warning("%s", check.fault)

        def chosen(learning: Learning, agent: int, measured: Sequence[str | None]) -> Collector:
            nonlocal made, seed
            stepper.feeding = None
            if privacy_of(learning).episode_seed(seed) != seed:
                environments.close()
                seed = None
                made, _ = make()
            new = chosen_collector(source, made, learning, seed, agent, measured)
            environments.callback(_close, new)
            return new

        def collector(learning: Learning, agent: int, measured: Sequence[str | None]) -> Stepped:
            return Stepped(stepper, stepper.call(lambda: chosen(learning, agent, measured)))

        stepper = Stepper(source.explain)
        record = stack.enter_context(
            site_record(out, log, own | {"env": source.name}, check.spaces, ours.network)
        )
        given = of_site(demos, check.spaces, record.joined.policy is not None)
        with site.explained("the controller", source.explain):
            logs = demonstrated(given, made, seed, 0)
        if ended:
            stack.callback(ended, record.joined)
        with threadpool_limits(1):  # the shared state must come out the same everywhere
            stepper.run(
                site.Site(check, collector, ours, identity, record, source.explain, logs), address
            )
    return record.joined


def _close(env: Env | Collector) -> None:
    """Its work is done, and how the run ended matters more than how this does."""

    def close() -> None:
        with suppress(BaseException):
            env.close()

    closing = Thread(target=close, daemon=True)
    closing.start()
    closing.join(CLOSE_SECONDS)
