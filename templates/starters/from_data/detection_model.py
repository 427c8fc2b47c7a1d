"""Faster R-CNN with a feature pyramid, on a pretrained ResNet."""

import timm
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import MultiScaleRoIAlign

LEVELS = {"layer2": "0", "layer3": "1", "layer4": "2"}


def detector(num_classes: int, size: int, pretrained: bool) -> nn.Module:
    """`size` is the shorter side to which it scales each image."""
    resnet = timm.create_model("resnet18.a1_in1k", pretrained)
    backbone = BackboneWithFPN(resnet, LEVELS, [128, 256, 512], out_channels=96)
    anchor_sizes = [[16, 32], [48, 64], [96, 128], [192, 320]]  # One level is added.
    return FasterRCNN(
        backbone,
        num_classes + 1,  # The background counts.
        min_size=size,
        max_size=2 * size,
        rpn_anchor_generator=AnchorGenerator(anchor_sizes, [[0.5, 1.0, 2.0]] * 4),
        box_roi_pool=MultiScaleRoIAlign(list(LEVELS.values()), 5, sampling_ratio=2),
        rpn_post_nms_top_n_train=500,
        rpn_post_nms_top_n_test=300,
        box_batch_size_per_image=128,
    )
