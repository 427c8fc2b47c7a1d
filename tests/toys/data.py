import os
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from toys.faults import rank, trace, trip


def noise():
    return 0.1 * (torch.rand(4) + np.random.rand() + random.random())


class Points(Dataset):
    """Points of three classes. `noisy` augments them from all three generators."""

    def __init__(
        self, size=22, seed=0, noisy=False, double=False, keys=None, broken=None
    ):
        trip("build")
        points = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
        self.points = points.double() if double else points
        self.labels = points[:, :3].argmax(1).tolist()
        self.seed, self.noisy, self.keys, self.broken = seed, noisy, keys, broken
        self.flag = [int(index % 3 == 0) for index in range(size)]
        self.epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if index == self.broken:
            raise OSError("planted fault")
        shift = noise() + 0.01 * (self.epoch or 0) if self.noisy else torch.zeros(4)
        trace(f"load {self.seed}", rank(), index, self.epoch, float(shift[0]))
        sample = self.points[index] + shift, self.labels[index]
        return dict(zip(self.keys, sample, strict=True)) if self.keys else sample


class Stream(IterableDataset):
    def __init__(self, size=22):
        self.points = Points(size, noisy=True)

    def __len__(self):
        return len(self.points)

    def __iter__(self):
        return (
            self.points[index] for index in torch.randperm(len(self.points)).tolist()
        )


class OwnPart(Stream):
    def indices(self):
        return range(rank(), len(self.points), int(os.getenv("WORLD_SIZE", "1")))

    def __len__(self):
        return len(self.indices())

    def __iter__(self):
        info = get_worker_info()
        own = self.indices()[info.id :: info.num_workers] if info else self.indices()
        return (self.points[index] for index in own)


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        while self.position < len(self.points):
            self.position += 1
            yield self.points[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Backwards:
    def __init__(self, dataset, stride=1):
        self.indices = range(len(dataset) - 1, -1, -stride)

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        return iter(self.indices)


def thirds(dataset):
    return dataset.flag


def doubled_collate(samples):
    points, labels = zip(*samples, strict=True)
    return 2 * torch.stack(points), torch.tensor(labels)


def pictures(masks):
    images = torch.rand(8, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    if masks:
        return [(image, torch.ones(32, 32, dtype=torch.long)) for image in images]
    return [{"pixel_values": image, "labels": 1} for image in images]


def own_shard():
    return Points(size=8 + 4 * rank())


def unnamed():
    return Stream()


def listed(size):
    from toys.streams import sample

    return [sample(number) for number in range(size)]
