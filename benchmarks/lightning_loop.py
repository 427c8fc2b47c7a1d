"""Training a classifier with Lightning's defaults."""

from typing import Any

from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer


def fit(model: nn.Module, optimizer: Optimizer, loader: Any, **options: Any) -> None:
    class Classifier(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[Tensor]) -> Tensor:
            return cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> Optimizer:
            return optimizer

    Trainer(max_epochs=1, **options).fit(Classifier(), loader)
