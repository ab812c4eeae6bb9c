"""The command line: arguments in, text out."""

import sys

from wsod.cli import jobs
from wsod.cli.commands import app
from wsod.errors import WsodError

app.command("submit")(jobs.submit_job)
app.add_typer(jobs.app, name="jobs")


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="wsod")
    except (WsodError, OSError) as error:
        sys.exit(f"error: {error}")
