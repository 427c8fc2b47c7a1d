"""A U-Net on a pretrained encoder: images in, a score per class and pixel out."""

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torchvision.transforms.functional import normalize


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class UNet(nn.Module):
    def __init__(self, num_classes: int, pretrained: bool, width: int = 48) -> None:
        super().__init__()
        self.encoder = timm.create_model(
            "resnet18.a1_in1k", pretrained, features_only=True, out_indices=range(4)
        )
        *finer, coarsest = self.encoder.feature_info.channels()
        self.bottom = block(coarsest, width)
        self.decoder = nn.ModuleList(block(width + n, width) for n in reversed(finer))
        self.head = nn.Conv2d(width, num_classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        statistics = self.encoder.pretrained_cfg
        inputs = normalize(images, statistics["mean"], statistics["std"])
        *finer, coarsest = self.encoder(inputs)
        features = self.bottom(coarsest)
        for layer, skipped in zip(self.decoder, reversed(finer), strict=True):
            enlarged = interpolate(features, skipped.shape[-2:])
            features = layer(torch.cat([enlarged, skipped], 1))
        return interpolate(self.head(features), images.shape[-2:], mode="bilinear")
