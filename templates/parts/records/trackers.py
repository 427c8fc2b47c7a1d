"""Sending log records on to TensorBoard, MLflow and Weights & Biases."""

import os
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import wandb
from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from parts.base.warning import warn_once

Tracker = Callable[[dict[str, Any]], None]


def tagged(record: dict[str, Any]) -> dict[str, float]:
    """A record's numbers under tags such as `train/loss`."""
    numbers: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, Mapping):
            numbers |= {f"{name}/{key}": v for key, v in value.items() if v is not None}
        elif name not in ("mode", "epoch", "iter", "step"):
            numbers[name] = value
    return {f"{record['mode']}/{name}": float(value) for name, value in numbers.items()}


def as_parameters(flags: dict[str, Any]) -> dict[str, Any]:
    """As a tracker's parameters: a number or a truth value as it is, all else as text."""
    return {k: v if isinstance(v, (int, float)) else str(v) for k, v in flags.items()}


def remembered(path: Path, create: Callable[[], str]) -> str:
    """An id that outlives the process, so that a resumed run is the same run."""
    if not path.exists() or not path.read_text():
        path.write_text(create())
    return path.read_text()


@contextmanager
def tensorboard_tracker(
    folder: Path, step: int, flags: dict[str, Any]
) -> Iterator[Tracker]:
    # purge_step hides what a killed run logged after its checkpoint.
    with SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1) as writer:
        # `add_hparams` would open a second file, after which readers ignore the first.
        file_writer: Any = writer.file_writer
        for summary in hparams(as_parameters(flags), {}):
            file_writer.add_summary(summary)

        def track(record: dict[str, Any]) -> None:
            if record["mode"] == "image":
                with import_module("PIL.Image").open(folder / record["file"]) as image:
                    pixels = np.array(image.convert("RGB"))
                writer.add_image(
                    record["name"], pixels, record["step"], dataformats="HWC"
                )
            else:
                for tag, value in tagged(record).items():
                    writer.add_scalar(tag, value, record["step"])
            writer.flush()

        yield track


def mlflow_run(client: Any, experiment: str, folder: Path) -> str:
    """The id of this folder's run. A server that does not know it gets a new one."""
    path = folder / "mlflow_run_id"
    if path.exists() and path.read_text():
        try:
            return str(client.get_run(path.read_text()).info.run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
    if not client.get_experiment_by_name(experiment):
        try:
            client.create_experiment(experiment)
        except MlflowException:
            if not client.get_experiment_by_name(
                experiment
            ):  # Or another job was quicker.
                raise
    number = client.get_experiment_by_name(experiment).experiment_id
    path.write_text(client.create_run(number, run_name=folder.name).info.run_id)
    return path.read_text()


def mlflow_name(tag: str) -> str:
    """It must also be a plain relative path, so no part of it is empty or a dot."""
    parts = re.sub(r"[^\w./ -]", "_", tag).split("/")
    return "/".join(part if part.strip(".") else f"_{part}" for part in parts)


@contextmanager
def mlflow_tracker(
    folder: Path, _step: int, flags: dict[str, Any]
) -> Iterator[Tracker]:
    store = os.getenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder.resolve()}/mlflow.db")
    client = MlflowClient(store)
    name = os.getenv("MLFLOW_EXPERIMENT_NAME", "Default")
    run = mlflow_run(client, name, folder)
    client.update_run(run, "RUNNING")
    known = client.get_run(run).data.params  # MLflow lets none of them change.
    new = [Param(k, str(v)) for k, v in as_parameters(flags).items() if k not in known]
    client.log_batch(run, params=new)
    # MLflow cannot forget, so steps that a killed run had sent are not sent again.
    sent = {
        mode: max(
            (m.step for m in client.get_metric_history(run, f"{mode}/step")), default=-1
        )
        for mode in ("train", "val", "hook")
    }

    def track(record: dict[str, Any]) -> None:
        step = record["step"]
        now = int(1000 * time.time())
        if record["mode"] == "image":
            client.log_artifact(run, str(folder / record["file"]), record["name"])
        elif step > sent[record["mode"]]:
            values = tagged(record) | {f"{record['mode']}/step": step}
            allowed = {mlflow_name(tag): v for tag, v in values.items()}
            client.log_batch(run, [Metric(k, v, now, step) for k, v in allowed.items()])

    try:
        yield track
    except BaseException:
        client.set_terminated(run, "FAILED")
        raise
    client.set_terminated(run)


@contextmanager
def wandb_tracker(folder: Path, _step: int, flags: dict[str, Any]) -> Iterator[Tracker]:
    run_id = remembered(folder / "wandb_run_id", lambda: uuid.uuid4().hex[:12])
    # Its metadata has the command line and the uncommitted diff, with any secret in them.
    settings = wandb.Settings(x_disable_meta=True, save_code=False)
    with wandb.init(
        id=run_id, name=folder.name, dir=folder, resume="allow", settings=settings
    ) as run:
        run.config.update(as_parameters(flags), allow_val_change=True)
        # wandb drops a record at a step of its own that a resumed run has had already.
        run.define_metric("*", step_metric="step")

        def track(record: dict[str, Any]) -> None:
            values: dict[str, Any] = {"step": record["step"]}
            if record["mode"] == "image":
                values[record["name"]] = wandb.Image(str(folder / record["file"]))
            else:
                values |= tagged(record)
            run.log(values)

        yield track


class Trackers(ExitStack):
    """Hands each record to the trackers. The failure of one must not cost a checkpoint."""

    def __init__(
        self, openers: Sequence[Any], folder: Path, step: int, flags: dict[str, Any]
    ) -> None:
        super().__init__()
        self.trackers: list[Tracker] = []
        for opener in openers:
            try:
                self.trackers.append(self.enter_context(opener(folder, step, flags)))
            except Exception as error:
                if step == 0:  # Nothing is lost yet, and it may be set up wrongly.
                    raise
                warn_once(f"A tracker has failed: {error!r}")

    def track(self, record: dict[str, Any]) -> None:
        for tracker in self.trackers:
            try:
                tracker(record)
            except Exception as error:  # noqa: BLE001 - A service can raise anything.
                warn_once(f"A tracker has failed: {error!r}")

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:  # noqa: PYI036
        try:
            super().__exit__(kind, error, traceback)
        except Exception as failure:  # noqa: BLE001
            warn_once(f"A tracker has failed: {failure!r}")
