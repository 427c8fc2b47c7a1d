"""The rivals in `benchmarks.pipelines`, all with a fused optimizer and workers that stay.

python -m benchmarks.pipeline_loops NAME WORK LENGTH WORKERS
"""

import itertools
import os
import sys
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks.pipeline_work import Timed, WaitingStream, dataset
from benchmarks.workload import BATCH

NAME, WORK, LENGTH, WORKERS = *sys.argv[1:3], *map(int, sys.argv[3:])


def make_optimizer(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)


def make_loader(split: str) -> DataLoader[Any]:
    return DataLoader(
        dataset(WORK, split),
        BATCH,
        shuffle=split == "train",
        num_workers=WORKERS,
        persistent_workers=True,
    )


def train_on(model: Any, optimizer: Any, batches: Any) -> None:
    for inputs, targets in batches:
        optimizer.zero_grad()
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()


def tuned() -> None:
    model = Timed(WORK)
    train = make_loader("train")
    val = make_loader("val")
    optimizer = make_optimizer(model)
    for epoch in range(LENGTH):
        train_on(model.train(), optimizer, train)
        with torch.no_grad():
            model.eval()
            print(sum(int((model(x).argmax(1) == y).sum()) for x, y in val))
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, f"epoch_{epoch}.pth")


def stream() -> None:
    model: Any = Timed(WORK)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    loader = DataLoader(WaitingStream(), BATCH, num_workers=WORKERS)
    train_on(model, make_optimizer(model), itertools.islice(loader, LENGTH))


def lightning() -> None:
    from pytorch_lightning import LightningModule, Trainer

    class Classifier(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = Timed(WORK)

        def training_step(self, batch: Any) -> Any:
            return cross_entropy(self.model(batch[0]), batch[1])

        def validation_step(self, batch: Any) -> None:
            self.log(
                "top1", (self.model(batch[0]).argmax(1) == batch[1]).float().mean()
            )

        def configure_optimizers(self) -> Any:
            return make_optimizer(self)

    trainer = Trainer(
        max_epochs=LENGTH, num_sanity_val_steps=0, enable_progress_bar=False
    )
    trainer.fit(Classifier(), make_loader("train"), make_loader("val"))


def mmengine() -> None:
    from mmengine.evaluator import BaseMetric
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    class Model(BaseModel):
        def __init__(self) -> None:
            super().__init__()
            self.model = Timed(WORK)

        def forward(self, inputs: Any, targets: Any, mode: str) -> Any:
            scores = self.model(inputs)
            if mode == "loss":
                return {"loss": cross_entropy(scores, targets)}
            return (scores.argmax(1) == targets).tolist()

    class Top1(BaseMetric):
        def process(self, data_batch: Any, data_samples: Any) -> None:
            self.results += data_samples

        def compute_metrics(self, results: list[bool]) -> dict[str, float]:
            return {"top1": sum(results) / len(results)}

    model = Model()
    Runner(
        model,
        "work",
        make_loader("train"),
        make_loader("val"),
        optim_wrapper={"optimizer": make_optimizer(model)},
        train_cfg={"by_epoch": True, "max_epochs": LENGTH},
        val_cfg={},
        val_evaluator=[Top1()],
        env_cfg={"mp_cfg": {"mp_start_method": os.getenv("START_METHOD", "fork")}},
    ).train()


if __name__ == "__main__":
    globals()[NAME]()
