"""Models and datasets whose scores are known beforehand."""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import Dataset

from toys.data import Points
from toys.faults import rank, trace


class Stored(Dataset):
    """The samples in a file that `torch.save` wrote."""

    def __init__(self, path="samples.pt", classes=None):
        self.samples = torch.load(path, weights_only=False)
        if classes:
            self.classes = classes

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        trace("sample", index, rank())
        return self.samples[index]


class Replay(nn.Module):
    """Gives the detections of a COCO results file, whose categories are labels."""

    def __init__(self, path="found.json"):
        super().__init__()
        self.found = defaultdict(list)
        for entry in json.loads(Path(path).read_text()):
            self.found[entry["image_id"]].append(entry)

    def detect(self, image_id):
        entries = self.found[image_id]
        boxes = torch.tensor([e["bbox"] for e in entries], dtype=torch.float64)
        boxes = boxes.view(-1, 4)
        found = {
            "boxes": torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1).float(),
            "scores": torch.tensor([e["score"] for e in entries]),
            "labels": torch.tensor([e["category_id"] for e in entries]).long(),
        }
        if all("segmentation" in entry for entry in entries):
            from pycocotools.mask import decode

            masks = [torch.tensor(decode(e["segmentation"]))[None] for e in entries]
            found["masks"] = [0.2 + 0.7 * mask for mask in masks]
        return found


def replay(model, batch):
    return [model.detect(target["image_id"]) for target in batch[1]], batch[1]


class Oracle(nn.Module):
    """Finds exactly what a target holds, and traces what it was given."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, images, targets):
        for image, target in zip(images, targets, strict=True):
            plain = {k: torch.as_tensor(v).tolist() for k, v in target.items()}
            role = "train" if torch.is_grad_enabled() else "val"
            trace(role, list(image.shape), image.mean((1, 2)).tolist(), plain)
        return {"loss": self.weight.square()}


def find_all(model, batch):
    model(*batch)
    found = [{**t, "scores": torch.ones(len(t["boxes"]))} for t in batch[1]]
    return found, batch[1]


class Lopsided(nn.Module):
    """Doubles an image, and treats no two of its flips and rotations alike."""

    def forward(self, images):
        large = images.repeat_interleave(2, -1).repeat_interleave(2, -2)
        return 0.5 * large + 0.3 * large.roll(1, -1) + 0.2 * large.roll(2, -2)


class Forgetful(nn.Module):
    """Traces how many of its earlier outputs are still in memory."""

    def __init__(self):
        super().__init__()
        self.outputs = []

    def forward(self, inputs):
        trace("alive", sum(not output.expired() for output in self.outputs))
        output = inputs.clone()
        self.outputs.append(StorageWeakRef(output.untyped_storage()))
        return output


class Keyed(nn.Module):
    def forward(self, inputs):
        return {"out": inputs, "aux": -inputs}


class OpenMMLabNet(nn.Module):
    def forward(self, return_loss, points, labels):
        assert not return_loss
        return list(points[:, :3].argmin(1) == labels)


class SelfScoring(Points):
    def evaluate(self, results, scale=1):
        places = [place for place, result in enumerate(results) if result.sum() > 0]
        return {"count": len(results), "places": scale * sum(places), "note": "text"}


class ModeNet(nn.Module):
    """Its loss tells in which modes it ran. Unless `always`, eval mode gives none."""

    def __init__(self, always):
        super().__init__()
        self.always, self.norm, self.head = always, nn.BatchNorm1d(4), nn.Linear(4, 1)
        self.norm.act = nn.ReLU()  # timm's norm layers have children.

    def forward(self, points, labels):
        output = self.head(self.norm(points))
        if not (self.training or self.always):
            return output
        modes = {"own_mode": float(self.training), "norm": float(self.norm.training)}
        return {"loss": output.square().mean()} | modes


def describe(predictions, targets):
    trace("metric", type(predictions).__name__, [float(p.sum()) for p in predictions])
    return {"count": len(targets), "nested": {"pair": [1, 2]}, "text": "left out"}


def make_constant(value):
    return lambda predictions, targets: value


def bundle():
    from torchmetrics import MetricCollection
    from torchmetrics.classification import MulticlassF1Score, MulticlassRecall

    return MetricCollection([MulticlassF1Score(3), MulticlassRecall(3, average=None)])


def spy_on_spools():
    def report(event, arguments):
        if event == "open" and ".predictions" in str(arguments[0]):
            name = os.path.basename(arguments[0])
            print(f"rank {os.environ['RANK']} opens {name}", flush=True)

    sys.addaudithook(report)
    return torch.nn.Identity()
