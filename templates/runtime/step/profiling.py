"""The `profiler` hook."""

from torch import profiler

from runtime.core.names import log
from runtime.core.world import world
from runtime.slots import args, spec


def make_profiler() -> profiler.profile:
    def write(result: profiler.profile) -> None:
        path = args.work_dir / "profile" / f"rank_{world.rank}.json"
        path.parent.mkdir(exist_ok=True)
        result.export_chrome_trace(str(path))
        table = result.key_averages().table(sort_by="self_cpu_time_total", row_limit=10)
        log.info(f"The trace is in {path}.\n{table}")

    schedule = profiler.schedule(
        wait=spec.profiler_wait,
        warmup=spec.profiler_warmup,
        active=spec.profiler_active,
        repeat=1,
    )
    return profiler.profile(schedule=schedule, on_trace_ready=write)
