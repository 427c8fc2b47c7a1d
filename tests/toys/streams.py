"""Streams and datasets that tell what reaches the model. A sample's first value is its id."""

import io
import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from toys.faults import rank, trace, trip


def ranks():
    return int(os.getenv("WORLD_SIZE", "1"))


def sample(number, noise=0.0):
    return torch.tensor([number, number % 3, number % 5, noise]).float(), number % 3


class Witness(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 3)

    def forward(self, points):
        kind = "step" if self.training else "scored"
        trip(kind)
        trace(kind, rank(), points[:, 0].int().tolist(), points[:, 3].tolist())
        return self.head(points[:, 1:])


class Whole(IterableDataset):
    def __init__(self, size=23, noisy=False, says=None):
        self.size, self.noisy, self.says = size, noisy, says

    def numbers(self):
        return list(range(self.size))

    def load(self, number):
        trace("read", os.getpid(), number)
        return sample(number, random.random() if self.noisy else 0)

    def __len__(self):
        return self.says or self.size

    def __iter__(self):
        return map(self.load, self.numbers())


class Parts(Whole):
    """Shards of five, dealt out to the ranks and then to their workers."""

    def own_shards(self):
        shards = [range(self.size)[first:][:5] for first in range(0, self.size, 5)]
        return shards[rank() :: ranks()]

    def numbers(self):
        info, shards = get_worker_info(), self.own_shards()
        shards = shards[info.id :: info.num_workers] if info else shards
        return [number for shard in shards for number in shard]

    def __len__(self):
        return self.says or sum(map(len, self.own_shards()))


class Stateful(Parts):
    position = start = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        for number in self.numbers()[self.position :]:
            self.position += 1
            yield self.load(number)

    def state_dict(self):
        return {"position": (self.position,)}

    def load_state_dict(self, state):
        (self.start,) = state["position"]


class Forgetful(Stateful):
    """Its state leaves out the order."""

    def numbers(self):
        return random.sample(super().numbers(), len(super().numbers()))


class SharedEpoch(Parts):
    """Sets an epoch that its workers share, as Hugging Face's streams do, but slowly."""

    def __init__(self):
        super().__init__()
        self.epoch = torch.zeros(()).share_memory_()

    def set_epoch(self, epoch):
        change = epoch - self.epoch
        time.sleep(0.05)
        self.epoch += change

    def load(self, number):
        return sample(number, float(self.epoch))


class ByTheClock(Parts):
    def load(self, number):
        return sample(number, time.time() % 1)


class Lengthless(IterableDataset):
    def __iter__(self):
        return map(sample, range(9))


class Numbered(Dataset):
    """With a generator of its own, which no global seed reaches."""

    def __init__(self, size=24, role="train"):
        self.size, self.role, self.generator = size, role, np.random.default_rng(0)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        trace(f"load {self.role}", os.getpid(), index)
        return sample(index, self.generator.random())


class OwnGenerator(Parts):
    generator = np.random.default_rng(0)

    def load(self, number):
        return sample(number, self.generator.random())


def reseed(dataset, seed, offset=0):
    dataset.generator = np.random.default_rng(seed + offset)


class Batched(Numbered):
    def __getitems__(self, indices):
        trace("batched", indices)
        return [sample(index, 0.5) for index in indices]


class Overriding(Batched):
    def __getitem__(self, index):
        return sample(index, 0.25)


class Ready(Overriding):
    def __getitems__(self, indices):
        return torch.utils.data.default_collate([sample(i, 0.75) for i in indices])


def as_it_is(batch):
    return batch


class Augmented(Numbered):
    def __init__(self):
        import albumentations

        super().__init__()
        noise = albumentations.GaussNoise(p=1)
        self.transform = albumentations.Compose([noise])

    def __getitem__(self, index):
        image = self.transform(image=np.full((4, 4, 3), 0.5, np.float32))["image"]
        return sample(index, float(image.mean()))


def reseed_albumentations(dataset, seed):
    dataset.transform.set_random_seed(seed)


def write_shards(folder, sizes):
    """The same numbers as WebDataset's archives and as Parquet files."""
    import pyarrow.parquet
    import webdataset

    Path(folder).mkdir()
    for shard, size in enumerate(sizes):
        numbers = range(sum(sizes[:shard]), sum(sizes[:shard]) + size)
        with webdataset.TarWriter(f"{folder}/{shard}.tar") as writer:
            for number in numbers:
                writer.write({"__key__": f"{number:04}", "cls": number})
        table = pyarrow.table({"number": list(numbers)})
        pyarrow.parquet.write_table(table, f"{folder}/{shard}.parquet")


def from_record(record):
    return sample(int(io.BytesIO(record["cls"]).read()))


def archives(shuffled=False):
    import webdataset

    dataset = webdataset.WebDataset(
        sorted(map(str, Path("shards").glob("*.tar"))),
        shardshuffle=10 if shuffled else False,
        detshuffle=shuffled,
        seed=1,
        nodesplitter=webdataset.split_by_node,
    )
    if shuffled:
        dataset = dataset.compose(webdataset.detshuffle(6, initial=6, seed=1))
    return dataset.map(from_record)


def from_row(row):
    return dict(zip(("points", "label"), sample(row["number"]), strict=True))


def tables(shuffled=False, by_rank=True):
    from datasets import load_dataset
    from datasets.distributed import split_dataset_by_node

    files = sorted(map(str, Path("shards").glob("*.parquet")))
    dataset = load_dataset(
        "parquet", data_files=files, split="train", streaming=True, cache_dir="cache"
    )
    if by_rank:
        dataset = split_dataset_by_node(dataset, rank(), ranks())
    if shuffled:
        dataset = dataset.shuffle(seed=1, buffer_size=6)
    return dataset.map(from_row)


def mean_score(predictions, targets):
    trace("metric", len(predictions), len(targets))
    return predictions.mean()
