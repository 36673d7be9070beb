"""The commands, each a thin call of a public function."""

import typer

from fednpg.cli import (
    certs,
    compare,
    evaluate,
    export,
    join,
    report,
    reproduce,
    resume,
    serve,
    sweep,
    train,
)

app = typer.Typer(
    help="Federated reinforcement learning with natural policy gradients.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    train.train,
    resume.resume,
    evaluate.evaluate,
    export.export,
    sweep.sweep,
    compare.compare,
    reproduce.reproduce,
    report.report,
    certs.certs,
    serve.serve,
    join.join,
):
    app.command()(command)
