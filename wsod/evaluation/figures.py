"""Line charts for the reports, as data URLs."""

import base64
import io
from collections.abc import Mapping

from matplotlib.figure import Figure

type Curves = Mapping[str, Mapping[float, float]]  # curve name -> step -> value

MAX_TWO_COLUMN_LABEL_LENGTH = 54


def to_data_url(content: bytes, media_type: str = "image/jpeg") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def plot_score_curves(panels: Mapping[str, Curves], y_scale: str = "linear") -> str:
    """Plot one panel for each metric or loss. Every panel has the same curve names."""
    labels = [name.replace("$", r"\$") for name in next(iter(panels.values()))]  # not mathtext
    figure = Figure((10, 3.4 + 0.12 * len(labels)), layout="constrained")
    for position, (metric, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(
            1, len(panels), position, xlabel="step", ylabel=metric, yscale=y_scale
        )
        for points in curves.values():
            axes.plot(list(points), list(points.values()), ".-", linewidth=1.2, markersize=4)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    column_count = 2 if max(map(len, labels)) <= MAX_TWO_COLUMN_LABEL_LENGTH else 1
    figure.legend(axes.lines, labels, frameon=False, loc="outside lower center", ncols=column_count)
    buffer, no_metadata = io.BytesIO(), dict.fromkeys(["Date", "Creator", "Type", "Format"])
    figure.savefig(buffer, format="svg", metadata=no_metadata)
    return to_data_url(buffer.getvalue(), "image/svg+xml")
