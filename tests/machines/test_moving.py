"""What goes to a device, and what is spread over several."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from lab import call
from parts.base.devices import to_device
from parts.scoring.restoration import self_ensemble
from parts.training.data_parallel import ListParallel, merge_outputs
from runtime.folder.history import History
from runtime.step import parallel
from toys.faults import read_trace
from toys.machines import ActivatedNorm

META, CPU = torch.device("meta"), torch.device("cpu")
Pair = namedtuple("Pair", "images labels")


@dataclass(frozen=True, slots=True)
class Batch:
    images: torch.Tensor
    name: str


class Graph:
    def __init__(self):
        self.edges = torch.ones(2)

    def to(self, device):
        self.edges = self.edges.to(device)


def test_each_thing_moves_as_its_own_to_would():
    packed = nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    batch = [packed, Batch(torch.ones(1), "a"), Graph()]
    moved = to_device(batch, META)
    assert moved[0].data.is_meta and moved[0].batch_sizes.is_cpu
    assert moved[1].images.is_meta and moved[1].name == "a" and moved[2].edges.is_meta
    assert batch[1].images.is_cpu and batch[2].edges.is_cpu


def test_dp_splits_the_fields_of_a_batch_and_keeps_their_names():
    images, labels = torch.arange(4), torch.arange(4) + 10
    for batch in ([images, labels], Pair(images, labels)):
        inputs, _ = ListParallel(nn.Identity()).scatter(
            (len, batch), {}, ["cpu", "cpu"]
        )
        parts = [[field.tolist() for field in part] for _, part in inputs]
        assert parts == [[[0, 1], [10, 11]], [[2, 3], [12, 13]]]
    assert inputs[1][1].labels.tolist() == [12, 13]
    merged = merge_outputs([Pair(images, torch.tensor(n)) for n in (1, 2)], CPU)
    assert (len(merged.images), merged.labels) == (8, 1.5)


def test_sync_bn_keeps_or_refuses_a_forward_of_the_layers_own(monkeypatch):
    from timm.layers import BatchNormAct2d

    monkeypatch.setattr(parallel, "world", SimpleNamespace(device=torch.device("cuda")))
    model = nn.Sequential(nn.BatchNorm2d(2), BatchNormAct2d(2)).eval()
    images = torch.randn(3, 2, 4, 4)
    expected = model(images)
    converted = parallel.synchronize_batch_norm(model).eval()
    assert all(isinstance(layer, nn.SyncBatchNorm) for layer in converted)
    assert converted(images).equal(expected) and expected.min() == 0
    with pytest.raises(SystemExit, match="would drop the `forward` that 0 has"):
        parallel.synchronize_batch_norm(nn.Sequential(ActivatedNorm(2)))


def test_what_a_replayed_graph_would_overwrite_is_copied():
    output = torch.zeros(1, 2, 2)

    def replay(images):
        return output.copy_(images)

    images = torch.arange(4.0).view(1, 2, 2)
    assert self_ensemble(replay, images).equal(images)
    optimizer = torch.optim.SGD([nn.Parameter(images)], 1)
    history = History(Mock(), optimizer, Mock(iteration=0))
    history.bar = Mock()
    history.record_step({"loss": replay(images)})
    replay(images + 1)
    assert history.unlogged[0][-1]["loss"].equal(images)


def test_cuda_graphs_and_accumulation_are_refused_together(lab):
    assert "CUDA graphs" in lab.error(compile="reduce-overhead", accumulate=2, gpus=1)


@pytest.mark.parametrize(("wish", "warns"), [(True, False), ("warn", True)])
def test_deterministic_may_warn(lab, wish, warns):
    script = lab.script(model=call("toys.machines.Asking"), deterministic=wish)
    script.run("--smoke", env={"TRACE": "trace"})
    assert read_trace(lab.folder / "trace", "deterministic")[0] == [True, warns]
