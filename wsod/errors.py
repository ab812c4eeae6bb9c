"""The exception for errors that the user can correct."""

import re
from collections.abc import Sequence


class WsodError(Exception):
    """An invalid input or environment. The command line prints it without a traceback."""


def raise_input_errors(problems: Sequence[str], max_count: int = 20) -> None:
    """Raise one error that lists the first ``max_count`` of ``problems``, if there are any."""
    if len(problems) == 1:
        raise WsodError(problems[0])
    if problems:
        lines = [f"{len(problems)} problems:", *problems[:max_count]]
        if len(problems) > max_count:
            lines.append(f"and {len(problems) - max_count} more")
        raise WsodError("\n  ".join(lines))


def reject_url_secrets(text: str) -> None:
    """Raise if ``text`` has a URL with a password or signature: URLs are logged and stored."""
    if re.search(r"://[^/\s]*:[^\s@]*@|://\S*[?&][\w-]*(sig|token|key|secret)[\w-]*=", text, re.I):
        raise WsodError("a URL holds a secret: give credentials in the environment instead")
