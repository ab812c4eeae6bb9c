"""Writes settings.md from the settings' own descriptions: python docs/settings.py"""

from pathlib import Path

from pydantic import BaseModel

from wsod.config.components import COMPONENTS
from wsod.config.recipes import DEFAULTS, flatten_settings, format_override, resolve_settings
from wsod.config.settings import Settings

HEADER = """# Settings

Give settings as `key=value` after a command, or as `settings={"key": value}` in Python. Write a
list as `a,b`, and `null` to unset a value. An unknown key or a bad value fails before any work
starts.

Only a recipe or `architecture` chooses the model. A setting that the model does not read is
refused, with the remedy; the column "Read by" names the one component that reads it.

- `train.*` applies to the model that is trained. With `label_sources=wstdn` there are two:
  `train.*` configures the WSTDN head, and `retrain.*` the dense detector.
- `retrain.boxes` is a shorthand: `regions` for the default, `head` for `label_sources=wstdn`, and
  `none` for `architecture=wstdn`.
- ContraCAM's settings are read by `localize`, `pretrain` and `probe`, and by a run with an
  `objects.*` setting.

The `best` and `paper` columns show where those recipes differ from `fast`. The recipe `wstdn` is
`fast` with `architecture=wstdn`.

| Key | `fast` | `best` | `paper` | Read by | Meaning |
|---|---|---|---|---|---|
"""


def get_description(key: str) -> str:
    model: type[BaseModel] = Settings
    for part in key.split("."):
        field = model.model_fields[part]
        model = field.annotation
    return " ".join(field.description.split())


def render_page() -> str:
    recipes, lines = [flatten_settings(resolve_settings(name)) for name in ("best", "paper")], []
    for key, default in DEFAULTS.items():
        differences = [format_override(r[key]) if r[key] != default else "" for r in recipes]
        reader = next((n for n, c in COMPONENTS.items() if key.startswith(c.key_prefixes)), "")
        cells = f"`{key}`", format_override(default), *differences, reader, get_description(key)
        lines.append(f"| {' | '.join(cells)} |\n")
    return HEADER + "".join(lines)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(render_page(), encoding="utf-8")
