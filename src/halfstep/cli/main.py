"""The `halfstep` command. Commands import what they need themselves, so that `--help` loads no PyTorch."""

import sys

import typer

from halfstep.cli import data, inference, language, report, training
from halfstep.cli.version import version_option
from halfstep.errors import TrainingError, UserError
from halfstep.startup import collect_less_often

app = typer.Typer(
    help="Train and run speech and language models, fast, from NeMo's configs, manifests and .nemo files.",
    callback=version_option,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    training.demo,
    training.train,
    training.profile,
    training.check,
    inference.evaluate,
    inference.transcribe,
    inference.punctuate,
    language.generate,
    report.report,
    training.average,
    inference.export,
    training.recipes,
):
    app.command()(command)
data.prepare.command()(language.tokens)
app.add_typer(data.prepare, name="prepare")
for each in (*app.registered_commands, *data.prepare.registered_commands):
    each.short_help = each.callback.__doc__  # or a list of commands cuts it off at the line's end


def main() -> None:
    collect_less_often()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="halfstep")
    except UserError as error:
        _exit(f"error: {error}", 2)
    except TrainingError as error:
        _exit(f"error: {error}", 1)
    except OSError as error:
        _exit(f"error: {error.filename or 'a file'}: {error.strerror or error}", 1)


def _exit(message: str, status: int) -> None:
    print(message, file=sys.stderr)
    sys.exit(status)
