"""A curve, drawn in characters."""

import bisect
from collections.abc import Iterator

from specgen.review.curves import Curve

WIDTH = 64
HEIGHT = 10


def chart(curve: Curve) -> Iterator[str]:
    """Each column shows all values of its stretch, so a short warm-up stays visible."""
    values = curve.values
    length = curve.iterations[-1] + 1
    low = min(values)
    high = max(values)
    peak = curve.iterations[values.index(high)]
    yield (
        f"{', '.join(filter(None, [curve.name, curve.remark]))}: first {values[0]:.6g},"
        f" highest {high:.6g} at iteration {peak + 1}, last {values[-1]:.6g}"
    )
    if low == high:
        return
    levels = [round((value - low) / (high - low) * (HEIGHT - 1)) for value in values]
    edges = [
        bisect.bisect_left(curve.iterations, n * length // WIDTH)
        for n in range(WIDTH + 1)
    ]
    columns = [
        set(levels[edges[n] : max(edges[n + 1], edges[n] + 1)]) for n in range(WIDTH)
    ]
    for level in reversed(range(HEIGHT)):
        label = {0: f"{low:.3g}", HEIGHT - 1: f"{high:.3g}"}.get(level, "")
        marks = "".join("*" if level in column else " " for column in columns)
        yield f"{label:>9} |{marks}".rstrip()
    yield f"{'':9} +{'-' * WIDTH}"
    yield f"{'':11}1{'iteration':^{WIDTH - 13}}{length:>12}"
