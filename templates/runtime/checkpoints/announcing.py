"""What the work folder is told at the start and at the end of training."""

from typing import Any

from runtime.checkpoints.experiment import Experiment
from runtime.core.names import State, log
from runtime.core.progress import Progress
from runtime.core.world import on_main, world
from runtime.folder.provenance import keep_source, record_start
from runtime.folder.work_folder import WorkFolder


def record_run(
    folder: WorkFolder,
    flags: State,
    progress: Progress,
    experiment: Experiment,
    **details: Any,
) -> None:
    """From the settings, `specgen results` tells in what runs differ."""
    details["settings"] = experiment.settings | experiment.options | experiment.datasets
    details["settings"]["train.py"] = f"{experiment.script['checksum']:08x}"
    details["is_as_rendered"] = experiment.script["is_as_rendered"]
    position = (progress.iteration, progress.finished)
    on_main(lambda: record_start(folder, flags, *position, **details))


def announce_start(folder: WorkFolder, progress: Progress) -> None:
    on_main(lambda: keep_source(folder, progress.iteration))
    folder.write_status("running")
    log.info("The model and the loader are ready.")
    devices = f"{world.size} x {world.device.type}, global batch {progress.batch}"
    log.info(f"Training in {folder.path} on {devices}.")


def announce_end(
    folder: WorkFolder, progress: Progress, experiment: Experiment
) -> None:
    """`specgen sweep` tells from modules.json whether the user's code has changed since."""
    state = "finished" if progress.is_complete else "stopped"
    folder.write_json("modules.json", experiment.modules.state_dict())
    folder.write_status(state)
    log.info(f"The run has {state} at iteration {progress.iteration}.")
