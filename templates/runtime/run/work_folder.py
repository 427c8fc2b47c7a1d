"""Opening the work folder, and saying there how the run stands."""

import atexit
import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from runtime.core.names import log
from runtime.core.world import on_main, world
from runtime.guards.folder import Console, lock_work_folder, log_evaluations
from runtime.scale.cluster import require_shared
from runtime.slots import args, has, spec
from runtime.storage.files import write_json


def open_work_folder() -> None:
    if args.smoke:
        scratch = (
            TemporaryDirectory(prefix="smoke_", dir=".")
            if has.spans_nodes
            else TemporaryDirectory(prefix="smoke_")
        )
        atexit.register(scratch.cleanup)
        args.work_dir = (
            world.gather(scratch.name)[0] if has.distributed else scratch.name
        )
    args.work_dir = Path(spec.folder).expanduser()
    on_main(lock_work_folder)
    name = spec.log_name
    text_log = logging.FileHandler(args.work_dir / name, "a", "utf-8", delay=True)
    for handler in (
        Console(),
        text_log,
    ):
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%F %T"))
        if has.log_level:
            handler.setLevel(spec.log_level)
        log.addHandler(handler)
    log.setLevel(("ERROR" if world.rank else "INFO") if has.distributed else "INFO")
    log.propagate = False
    if has.validates:
        log_evaluations()
    if has.spans_nodes:
        require_shared(args.work_dir)


def write_status(state: str) -> None:
    write_json("status.json", {"state": state})
