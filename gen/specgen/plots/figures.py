"""Drawing panels of lines into a PNG or SVG file."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from specgen.language.diagnostics import Problem, SpecError
from specgen.output.transaction import change_files

Panel = Mapping[str, Mapping[int, float]]  # by label, each line's values by iteration
FORMATS = ("png", "svg")
MARKED_UP_TO = 40  # points
DASHES = ("solid", "dashed", "dotted", "dashdot")


def draw(
    panels: Mapping[str, Panel],
    labels: Sequence[str],
    output: Path,
    bands: Mapping[str, Panel] | None = None,
) -> None:
    """A label has one colour in all panels, which have their titles as keys.

    `bands` has, in the same layout, how far a band reaches to either side of a line.
    """
    kind = output.suffix.lower().lstrip(".")
    if kind not in FORMATS:
        raise SpecError(Problem(f"`{output}` must end in `.png` or `.svg`"))
    try:
        import matplotlib
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter, MaxNLocator
    except ImportError as error:
        message = f"plots need matplotlib: {error}"
        raise SpecError(Problem(message, help="pip install matplotlib")) from None

    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    picture = io.BytesIO()
    lines = {}
    first = None
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        size = (
            max(4.4 * columns, 6),
            3.0 * rows + 0.3 * math.ceil(len(labels) / columns),
        )
        figure = Figure(size, layout="constrained")
        for number, (title, panel) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, number, sharex=first)
            first = first or axes
            is_sparse = max(map(len, panel.values())) <= MARKED_UP_TO
            for label, points in panel.items():
                lap, colour = divmod(labels.index(label), 10)
                (lines[label],) = axes.plot(
                    list(points),
                    list(points.values()),
                    color=f"C{colour}",
                    linestyle=DASHES[lap % len(DASHES)],
                    linewidth=1.3,
                    marker="." if is_sparse or len(points) == 1 else "",
                )
                if band := (bands or {}).get(title, {}).get(label):
                    axes.fill_between(
                        list(band),
                        [points[step] - reach for step, reach in band.items()],
                        [points[step] + reach for step, reach in band.items()],
                        color=f"C{colour}",
                        alpha=0.2,
                        linewidth=0,
                    )
            axes.set(title=title, xlabel="iteration")
            axes.xaxis.set_major_locator(
                MaxNLocator(6, integer=True, steps=[1, 2, 5, 10])
            )
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.3)
        shown = [label for label in labels if label in lines]
        figure.legend(
            [lines[label] for label in shown],
            shown,
            loc="outside upper center",
            ncols=columns,
            frameon=False,
        )
        figure.savefig(picture, format=kind, dpi=120)
    change_files({output: picture.getvalue()})
