"""The call by which a Gymnasium environment takes part in a federation, as a site."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from threadpoolctl import threadpool_limits

from fednpg.collectors.demos import fallbacks_of, is_file
from fednpg.collectors.fallback import check_shadow
from fednpg.config import MIN_SITES, NO_DEMOS, REPLY_AFTER, Settings, validated
from fednpg.envs.making import sources
from fednpg.envs.naming import EnvLike
from fednpg.errors import require
from fednpg.importing import imported
from fednpg.sites.record import Joined, check_safeguards, site_record
from fednpg.storage.files import absolute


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
    columns: object = (),
    limit: object = (),
    fallback: object = None,
    shadow: bool = False,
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
        env_args: The arguments of the environment.
        env_python: The simulator's own Python, or virtual environment.
        timeout: With `env_python`, the seconds that one step may take.
        wrapper: A Gymnasium wrapper to put around the environment. There may be several.
        info: An entry of `info` that the site reports at episodes' ends, if the server logs it.
            There may be several.
        algo: The site's copy of the algorithm, if the federation's is not one of ours.
        network: The site's copy of the network, if the federation's is not one of ours.
        demos: This site's logs or controller, which stay here.
        columns: If the logs are a table, its columns for observations, actions, rewards or
            episodes, as NAME=A,B. There may be several.
        limit: KEY=VALUE: the mean over episodes of the sum of info[KEY] stays within VALUE. There
            may be several. The server is told of none.
        fallback: A controller that acts while the policy is not trusted, or "none". Unset: the
            controller of `demos`.
        shadow: Have the fallback's controller always act, and never the policy.
        seed: Makes the site repeatable, so whoever knows or guesses it can replay the site.
            It has no effect if the run has an `epsilon`. Unset: secret.
        min_steps: The smallest batch to report on.
        min_sites: The smallest sum to add to. With 2, the other site can work out this site's
            terms, and with 1 the server may read them.
        max_epsilon: Take part only in a run whose `epsilon` is this or less.
        honest: If the run has an `epsilon`, the most sites of a sum, with this one, on whose noise
            the site relies. Unset: all but one.
        reply_after: If the run has an `epsilon`, the seconds that the site has for its episodes.
            It replies just then, so that the time tells nothing of them.
        log: A file that gets a JSON line for each message sent.
        patience: Seconds to keep dialling a server that is down.
        ended: Called with the result, even if an error or Ctrl-C ends the site.

    Returns:
        The site's latest policy, its own metrics, and a count of what it sent.
    """
    require("fednpg.sites.site", "sites")
    from fednpg.engines.grpc import wire
    from fednpg.engines.grpc.conditions import Conditions
    from fednpg.engines.grpc.credentials import Credentials
    from fednpg.sites.environment import SiteEnvironment
    from fednpg.sites.site import Site

    wire.split_address(address)
    # The simulator runs in this process, and may change the working folder at any time.
    certs = absolute(certs)
    out = absolute(out) if out else out
    log = absolute(log) if log else log
    if isinstance(demos, str | Path) and is_file(str(demos)):
        demos = absolute(demos)

    env_settings = {"env_args": dict(env_args or {}), "env_python": env_python, "wrapper": wrapper}
    own = validated(Settings, {"demos": demos, "fallback": fallback, "limit": limit, "agents": 1})
    (fallback_name,) = fallbacks_of(own)
    check_shadow(shadow, has_fallback=fallback_name != NO_DEMOS)
    check_safeguards(
        out, own.limit, fallback_is_set=bool(own.fallback) or fallback_name != NO_DEMOS
    )
    if max_epsilon:
        seed = None
    conditions = Conditions.of(
        algo,
        network,
        seed=seed,
        info=info,
        min_steps=min_steps,
        min_sites=min_sites,
        max_epsilon=max_epsilon,
        honest=honest,
        reply_after=reply_after,
        patience=patience,
    )
    credentials = Credentials.read(certs)
    if isinstance(env, str) and ":" in env and not env_python:
        imported(env, may_move=True)
    (source,) = sources(validated(Settings, env_settings | {"agents": 1, "timeout": timeout}), env)
    env_settings |= {"env": source.name, "limit": own.limit}

    with ExitStack() as stack:
        environment = SiteEnvironment(source, seed)
        stack.callback(environment.close)
        check = environment.open()
        environment.guard(own.limits_of(0), fallback_name)
        limits, guard = environment.safeguards
        if guard:
            guard.shadow = shadow
        record = stack.enter_context(
            site_record(out, log, env_settings, check.spaces, conditions.network)
        )
        record.watch(credentials.name, guard)
        logs = environment.logs(list(own.demos), columns, record.joined.policy is not None)
        if ended:
            stack.callback(ended, record.joined)
        with threadpool_limits(1):  # The shared state must come out the same at every site.
            site = Site(
                check,
                environment.sampler,
                conditions,
                credentials,
                record,
                source.explain,
                logs,
                limits,
                has_fallback=guard is not None,
            )
            record.site = site
            environment.stepper.run(site, address)
    return record.joined
