"""Writes one small model's weights as timm, Lightning and mmengine save them.

Run it in the environment of `make bench`. The files are from timm 1.0.32,
Lightning 2.6.6 and mmengine 0.10.7.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import pytorch_lightning as lightning
import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner
from timm.utils import CheckpointSaver, ModelEmaV3
from torch.utils.data import DataLoader

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[1]))
from toys.models import Net

SAMPLES = [torch.ones(4)] * 4


class Lit(lightning.LightningModule):
    def __init__(self, options):
        super().__init__()
        self.save_hyperparameters()
        self.model = make_net()

    def training_step(self, batch):
        return self.model(batch).mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])]


class Engine(BaseModel):
    def __init__(self):
        super().__init__()
        net = make_net()
        self.body, self.head = net.body, net.head

    def forward(self, points, mode):
        return {"loss": self.head(self.body(points)).mean()}


def make_net():
    torch.manual_seed(0)
    return Net()


def with_timm(folder):
    net = make_net()
    saver = CheckpointSaver(
        net,
        torch.optim.AdamW(net.parameters()),
        args=argparse.Namespace(model="net", mean=(0.5, 0.5)),
        model_ema=ModelEmaV3(net),
        checkpoint_dir=folder,
    )
    saver.save_checkpoint(0, metric=1.0)
    return folder / "last.pth.tar"


def with_lightning(folder):
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(Lit(argparse.Namespace(data=Path("data"))), DataLoader(SAMPLES))
    trainer.save_checkpoint(folder / "last.ckpt")
    return folder / "last.ckpt"


def with_mmengine(folder):
    Runner(
        Engine(),
        str(folder / "run"),
        train_dataloader=DataLoader([(sample,) for sample in SAMPLES]),
        train_cfg={"by_epoch": True, "max_epochs": 1},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0}},
        param_scheduler={"type": "MultiStepLR", "milestones": [5]},
    ).train()
    return folder / "run/epoch_1.pth"


if __name__ == "__main__":
    torch.save(make_net().state_dict(), HERE / "bare.pth")
    for write in (with_timm, with_lightning, with_mmengine):
        with tempfile.TemporaryDirectory() as folder:
            name = write.__name__.removeprefix("with_")
            shutil.copy(write(Path(folder)), HERE / f"{name}.pth")
