from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fednpg
from fednpg.cli.options import (
    ENV_HELP,
    Algo,
    EnvArgs,
    EnvPython,
    Info,
    Network,
    Wrappers,
    parse_env_args,
)
from fednpg.cli.output import prints_to_stderr
from fednpg.config import MIN_SITES, REPLY_AFTER
from fednpg.engines.processes import prepare_this_process

if TYPE_CHECKING:
    from fednpg.sites.record import Joined


def join(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The server.")],
    env: Annotated[str, typer.Argument(metavar="ENV", help=ENV_HELP)],
    certs: Annotated[Path, typer.Option(metavar="DIR", help="This site's folder of certificates.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The site's folder: the policy, and its own metrics."),
    ] = None,
    env_arg: EnvArgs = None,
    env_python: EnvPython = None,
    timeout: Annotated[
        float, typer.Option(help="With --env-python, the seconds that one step may take.")
    ] = 300,
    wrapper: Wrappers = None,
    info: Info = None,
    algo: Algo = None,
    network: Network = None,
    demos: Annotated[
        str | None, typer.Option(metavar="FILE.npz|module:function", help="Logs or a controller.")
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(
            help="Makes the site repeatable, so whoever knows or guesses it can replay the site. "
            "Unset: secret.",
        ),
    ] = None,
    min_steps: Annotated[int, typer.Option(help="The smallest batch to report on.")] = 64,
    min_sites: Annotated[
        int,
        typer.Option(
            help="The smallest sum to add to. With 2 the other site can work out this one's "
            "terms, and with 1 the server may read them."
        ),
    ] = MIN_SITES,
    max_epsilon: Annotated[
        float | None, typer.Option(help="Take part only in a run whose --epsilon is this or less.")
    ] = None,
    honest: Annotated[
        int | None,
        typer.Option(help="The most sites of a sum on whose noise to rely. Unset: all but one."),
    ] = None,
    reply_after: Annotated[
        float,
        typer.Option(
            help="Under --epsilon, the seconds that the site has for its episodes. It replies "
            "just then, so that the time tells nothing of them."
        ),
    ] = REPLY_AFTER,
    log: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append a JSON line for each message sent.")
    ] = None,
    patience: Annotated[
        float, typer.Option(help="Seconds to keep dialling a server that is down.")
    ] = 3600,
) -> None:
    prepare_this_process()
    results: list[Joined] = []
    try:
        with prints_to_stderr():
            fednpg.join(
                address,
                env,
                certs=certs,
                out=out,
                env_args=parse_env_args(env_arg),
                env_python=env_python,
                timeout=timeout,
                wrapper=wrapper or (),
                info=info or (),
                algo=algo,
                network=network,
                demos=demos,
                seed=seed,
                min_steps=min_steps,
                min_sites=min_sites,
                max_epsilon=max_epsilon,
                honest=honest,
                reply_after=reply_after,
                log=log,
                patience=patience,
                ended=results.append,
            )
    finally:
        for joined in results:
            _print(joined)


def _print(joined: "Joined") -> None:
    if joined.messages:
        print(f"{'sent':<14}{'messages':>10}{'bytes':>16}")
    for kind, count in joined.messages.items():
        print(f"{kind:<14}{count:>10,}{joined.sizes[kind]:>16,}")
    if joined.saved:
        print(f"saved {joined.path} ({', '.join(joined.saved)})")
