"""The contestants of `benchmarks.steps`, each in its documented default form.

python -m benchmarks.loops NAME OPTIMIZER SAMPLES
"""

import os
import sys
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.workload import BATCH, Mlp, Samples

NAME = sys.argv[1]
OPTIMIZER = sys.argv[2]
SAMPLES = int(sys.argv[3])


def make_optimizer(model: Any, **options: Any) -> torch.optim.Optimizer:
    options |= {"momentum": 0.9} if OPTIMIZER == "SGD" else {}
    return getattr(torch.optim, OPTIMIZER)(model.parameters(), lr=1e-3, **options)


def make_loader() -> DataLoader[Any]:
    return DataLoader(Samples(SAMPLES), BATCH, shuffle=True)


def plain_loop(model: Any, optimizer: Any, loader: Any) -> None:
    for inputs, targets in loader:
        optimizer.zero_grad()
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()


def textbook() -> None:
    model = Mlp()
    plain_loop(model, make_optimizer(model), make_loader())


def bare() -> None:
    model = Mlp()
    loader = make_loader()
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        samples = loader.dataset
        loader = DataLoader(samples, BATCH, sampler=DistributedSampler(samples))
    plain_loop(model, make_optimizer(model, fused=True), loader)


def lightning() -> None:
    from benchmarks.lightning_loop import fit

    model = Mlp()
    fit(model, make_optimizer(model), make_loader())


def mmengine() -> None:
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    class Model(BaseModel):
        def __init__(self) -> None:
            super().__init__()
            self.model = Mlp()

        def forward(self, inputs: Any, targets: Any, mode: str) -> Any:
            return {"loss": cross_entropy(self.model(inputs), targets)}

    model = Model()
    Runner(
        model,
        "work",
        make_loader(),
        optim_wrapper={"optimizer": make_optimizer(model)},
        train_cfg={"by_epoch": True, "max_epochs": 1},
    ).train()


def accelerate() -> None:
    from accelerate import Accelerator

    accelerator = Accelerator()
    model = Mlp()
    model, optimizer, loader = accelerator.prepare(
        model, make_optimizer(model), make_loader()
    )
    for inputs, targets in loader:
        optimizer.zero_grad()
        accelerator.backward(cross_entropy(model(inputs), targets))
        optimizer.step()


def ignite() -> None:
    from ignite.engine import create_supervised_trainer

    model = Mlp()
    trainer = create_supervised_trainer(model, make_optimizer(model), cross_entropy)
    trainer.run(make_loader())


if __name__ == "__main__":
    globals()[NAME]()
