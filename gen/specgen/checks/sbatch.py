"""How sbatch names options and spells times."""

from specgen.language.nodes import Node


def further_options(spec: Node) -> dict[str, Node]:
    """`slurm.options`, by the names that sbatch knows."""
    return {
        str(key).removeprefix("--").replace("_", "-"): node
        for key, node in spec["slurm.options"].items()
    }


def seconds_in(time: str) -> int:
    """Slurm's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    days, _, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    within_day = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return 86400 * int(days or 0) + within_day
