"""The profiler"""

from pathlib import Path

from torch.profiler import profile, schedule

from runtime.core.names import log
from runtime.core.world import world


def make_profiler(folder: Path, wait: int, warmup: int, active: int) -> profile:
    def write(result: profile) -> None:
        path = folder / "profile" / f"rank_{world.rank}.json"
        path.parent.mkdir(exist_ok=True)
        result.export_chrome_trace(str(path))
        table = result.key_averages().table(sort_by="self_cpu_time_total", row_limit=10)
        log.info(f"The trace is in {path}.\n{table}")

    steps = schedule(wait=wait, warmup=warmup, active=active, repeat=1)
    return profile(schedule=steps, on_trace_ready=write)
