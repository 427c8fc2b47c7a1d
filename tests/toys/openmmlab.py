"""Models and datasets with the conventions of mmcv, mmdet and mmengine."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

BOXES = [[0, 0, 8, 8], [8, 8, 20, 16]]


class Container:
    """Has the attributes of mmcv's DataContainer."""

    def __init__(self, data, stack=False, cpu_only=False, pad_dims=2, padding_value=0):
        self.data, self.stack, self.cpu_only = data, stack, cpu_only
        self.pad_dims, self.padding_value = pad_dims, padding_value


def mask_of(box):
    mask = np.zeros((24, 24), np.uint8)
    mask[box[1] : box[3], box[0] : box[2]] = 1
    return mask


class Scenes:
    """Each image has one box of each of two classes. Images differ in size."""

    def __init__(self, size):
        assert isinstance(size, tuple)
        self.flag = [index % 2 for index in range(6)]

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {
            "img": Container(torch.ones(3, 4 + index, 9 - index), stack=True),
            "img_metas": Container({"index": index}, cpu_only=True),
        }

    def get_ann_info(self, _):
        missed = {"bboxes_ignore": np.array([[20, 20, 23, 23]]), "labels_ignore": [0]}
        return {"bboxes": np.array(BOXES), "labels": np.array([0, 1])} | missed

    def evaluate(self, results, metric):
        return {metric: sum(len(rows) for result in results for rows in result)}


class CocoScenes(Scenes):
    def __init__(self, size):
        super().__init__(size)
        objects = [
            {"bbox": [x, y, r - x, b - y], "category_id": 7 + n, "area": 64, "box": box}
            for n, box in enumerate(BOXES)
            for x, y, r, b in [box]
        ]
        self.data_infos = [{"id": 100 + index} for index in range(6)]
        self.cat2label, self.cat_ids = {7: 0, 8: 1}, [7, 8]
        self.CLASSES = ("cup", "jug")
        self.coco = SimpleNamespace(
            imgToAnns={info["id"]: objects for info in self.data_infos},
            annToMask=lambda entry: mask_of(entry["box"]),
        )


class Detector(nn.Module):
    """Finds the first box, and misses the second, if asked for the original scale."""

    def __init__(self, masks=False, proposes=False):
        super().__init__()
        self.weight, self.masks = nn.Parameter(torch.zeros(())), masks
        self.proposes = proposes

    def init_weights(self):
        nn.init.constant_(self.weight, 5.0)

    def train_step(self, batch, optimizer):
        assert batch["img"].dim() == 4 and len(batch["img"]) == len(batch["img_metas"])
        loss = self.weight.square()
        return {"loss": loss, "log_vars": {"loss": loss.item()}, "num_samples": 2}

    def forward(self, img, img_metas, return_loss=True, rescale=False):
        assert not return_loss
        rows = [np.array([[*BOXES[0], 0.9]]) * (1 if rescale else 3), np.zeros((0, 5))]
        result = (rows, [[mask_of(BOXES[0])], []]) if self.masks else rows
        return [rows[0] if self.proposes else result for _ in img_metas]


class Restorer(Detector):
    def forward(self, img, img_metas, test_mode=False):
        assert test_mode
        return [img_metas] * 2


class Instances(SimpleNamespace):
    def get(self, key, default):
        return vars(self).get(key, default)


class EngineScenes:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {"inputs": torch.ones(2), "data_samples": index}

    def get_data_info(self, index):
        objects = [
            {"bbox": box, "bbox_label": n, "mask": [[x, y, r, y, r, b, x, b]]}
            for n, box in enumerate(BOXES)
            for x, y, r, b in [box]
        ]
        return {"height": 24, "width": 24 - index % 2, "instances": objects}


class EngineDetector(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def data_preprocessor(self, batch, training):
        return batch

    def forward(self, inputs, data_samples, mode):
        return {"loss_box": super().forward(inputs).square()}

    def val_step(self, batch):
        found = {
            "bboxes": torch.tensor(BOXES[:1]),
            "scores": torch.ones(1),
            "labels": torch.zeros(1),
        }
        mask = torch.tensor(mask_of(BOXES[0]))[None]
        return [
            SimpleNamespace(
                pred_instances=Instances(masks=mask[..., : 24 - i % 2], **found)
            )
            for i in batch["data_samples"].tolist()
        ]


class SelfStepping(EngineDetector):
    def train_step(self, batch, optim_wrapper):
        raise AssertionError
