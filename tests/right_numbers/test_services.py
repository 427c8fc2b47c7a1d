"""Trackers, Slurm and the machine's GPUs, in the cases where their own habits surprise."""

import pytest
import torch
from mlflow import MlflowClient
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from parts.base.devices import to_device
from parts.records.trackers import (
    Trackers,
    mlflow_run,
    mlflow_tracker,
    tensorboard_tracker,
)
from specgen.sweeps.devices import Gpus, visible_gpus


def test_tensorboards_reader_follows_a_run_as_it_goes(tmp_path):
    with tensorboard_tracker(tmp_path, 0, {"lr": 0.1}) as track:
        reader = EventAccumulator(str(tmp_path / "tensorboard"))
        for step in (1, 2):
            track({"mode": "train", "step": step, "loss": 0.5})
            assert len(reader.Reload().Scalars("train/loss")) == step
    assert reader.PluginTagToContent("hparams")


@pytest.mark.slow
def test_mlflow_takes_odd_classes_a_forgotten_run_and_a_quicker_job(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    (tmp_path / "mlflow_run_id").write_text("0" * 32)
    with mlflow_tracker(tmp_path, 5, {}) as track:
        track({"mode": "val", "step": 6, "IoU/.": 0.5, "IoU/": 0.25, "IoU/..": 0.75})
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    run = client.get_run((tmp_path / "mlflow_run_id").read_text())
    assert sorted(run.data.metrics.values()) == [0.25, 0.5, 0.75, 6]

    class Overtaken(MlflowClient):
        def create_experiment(self, name):
            client.create_experiment(name)
            return super().create_experiment(name)

    (tmp_path / "other").mkdir()
    late = Overtaken(f"sqlite:///{tmp_path}/mlflow.db")
    assert client.get_run(mlflow_run(late, "shared", tmp_path / "other"))


def test_a_tracker_that_does_not_open_stops_only_a_new_run(tmp_path):
    (tmp_path / "tensorboard").touch()
    with pytest.raises(OSError):
        Trackers([tensorboard_tracker], tmp_path, 0, {})
    assert Trackers([tensorboard_tracker], tmp_path, 5, {}).trackers == []


def test_tasks_with_gpus_of_their_own_still_see_their_peers(lab):
    script = lab.script(slurm={"options": {"gpus-per-task": 1}}, gpus=2)
    assert '#SBATCH --gpu-bind="none"' in script.path.with_suffix(".sbatch").read_text()


LISTING = """GPU 0: NVIDIA A100 (UUID: GPU-aa)
  MIG 1g.5gb      Device  0: (UUID: MIG-b1)
  MIG 1g.5gb      Device  1: (UUID: MIG-b2)
"""


@pytest.mark.parametrize(
    ("variables", "shown"),
    [
        ({}, {"CUDA_VISIBLE_DEVICES": "MIG-b2"}),
        ({"ROCR_VISIBLE_DEVICES": "4,6"}, {"HIP_VISIBLE_DEVICES": "1"}),
        ({"HIP_VISIBLE_DEVICES": "2,3"}, {"HIP_VISIBLE_DEVICES": "3"}),
        (
            {"CUDA_VISIBLE_DEVICES": "2,3", "ROCR_VISIBLE_DEVICES": "2,3"},
            {"CUDA_VISIBLE_DEVICES": "3"},
        ),
    ],
)
def test_a_sweeps_second_run_gets_the_second_device(lab, monkeypatch, variables, shown):
    lab.write("nvidia-smi", f"#!/bin/sh\necho '{LISTING}'").chmod(0o755)
    monkeypatch.setenv("PATH", str(lab.folder))
    for prefix in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{prefix}_VISIBLE_DEVICES", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    gpus = Gpus(visible_gpus())
    assert gpus.shown_to(1, gpus.pick(1, busy=gpus.pick(1, []))) == shown


@pytest.mark.slow
def test_a_batch_of_hugging_face_moves_tensor_by_tensor(monkeypatch):
    from transformers import BatchEncoding

    monkeypatch.setattr(BatchEncoding, "to", lambda *_: pytest.fail("It would block."))
    batch = BatchEncoding({"input_ids": torch.zeros(2)})
    assert to_device(batch, torch.device("meta")).input_ids.is_meta
    assert batch.input_ids.is_cpu
