"""The `profiler` hook."""

from pathlib import Path

from torch import profiler

from runtime.errors import log
from runtime.world import world


def make_profiler(
    folder: Path, wait: int, warmup: int, active: int
) -> profiler.profile:
    def write(result: profiler.profile) -> None:
        path = folder / "profile" / f"rank_{world.rank}.json"
        path.parent.mkdir(exist_ok=True)
        result.export_chrome_trace(str(path))
        table = result.key_averages().table(sort_by="self_cpu_time_total", row_limit=10)
        log.info(f"The trace is in {path}.\n{table}")

    schedule = profiler.schedule(wait=wait, warmup=warmup, active=active, repeat=1)
    return profiler.profile(schedule=schedule, on_trace_ready=write)
