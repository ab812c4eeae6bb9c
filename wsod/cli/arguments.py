"""The arguments and options that several commands share."""

from typing import Annotated, Any

from typer import Argument, Option

Data = Annotated[
    str, Argument(help="A directory of tagged images in any layout, or a card such as voc2007.")
]
Spec = Annotated[str, Argument(help="A YAML file, or the name of one in jobs/.")]
Images = Annotated[str, Argument(help="An image, a directory, or a glob in quotes.")]
Model = Annotated[str, Argument(help="A model directory, such as runs/photos/model.")]
Assignments = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings, such as seed=1.")
]
DataOverride = Annotated[str | None, Option("--data", help="Instead of the file's data.")]
Out = Annotated[str | None, Option(help="The run directory. Default: runs/NAME.")]
Recipe = Annotated[str | None, Option(help="fast (the default), best, wstdn or paper.")]
Workers = Annotated[
    int | None,
    Option(min=1, help="Training workers. Default: one per GPU or CPU; none for a short job."),
]
Address = Annotated[str | None, Option(help="A Ray cluster. Default: a private, local one.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    from wsod.config.recipes import parse_overrides  # --help does not wait for pydantic

    return parse_overrides(assignments)
