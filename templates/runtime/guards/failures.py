"""Leaving a record of a failure, and saving what can be saved."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from runtime.core.names import log
from runtime.core.world import world
from runtime.slots import args, has
from runtime.storage.files import write_file


def is_on_all_ranks(error: BaseException) -> bool:
    """Where this script gives up with a message, all its ranks do."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return isinstance(error, SystemExit) and place.filename == __file__


@contextmanager
def recording_failures() -> Iterator[None]:
    """A failure on any rank goes into the log and into status.json."""
    try:
        yield
    except BaseException as error:
        if not is_on_all_ranks(error):
            log.exception(f"Rank {world.rank} failed:")
        elif world.rank == 0:
            log.error(f"Error: {error}")
        if has.wraps_in_ddp:
            if "find_unused_parameters" in str(error):
                fix = "set `dist.find_unused_parameters: true` in the spec, or `freeze`"
                log.error(f"Some parameters got no gradient: {fix} them.")
        # A refusal to start leaves the status of the run that the folder holds.
        status = args.work_dir / "status.json"
        has_ended = status.exists() and "running" not in status.read_text()
        if not (has_ended and is_on_all_ranks(error)):
            with suppress(SystemExit):
                write_file(
                    status.name, lambda file: file.write(b'{"state": "failed"}\n')
                )
        if isinstance(error, Exception) or is_on_all_ranks(error):
            sys.exit(1)
        raise


@contextmanager
def saving_on_failure(save: Callable[[], None]) -> Iterator[None]:
    """An error in an evaluation must not cost the training before it."""
    try:
        yield
    except (SystemExit, Exception) as error:
        if is_on_all_ranks(error) or world.size == 1:  # Saving takes all ranks.
            save()
        raise
