"""Small configs, and the source of a project on mmengine."""

PLAIN = ("--model", "toys.models.Net", "--dataset", "toys.data.Points")
CLASSIFIER = """
model = dict(type="ImageClassifier", head=dict(topk=(1,)))
data = dict(samples_per_gpu=4, train=dict(type="A"), val=dict(type="A", split="val"))
optimizer = dict(type="SGD", lr=0.1, momentum=0.9, weight_decay=1e-4)
runner = dict(type="EpochBasedRunner", max_epochs=3)
"""
ENGINE = """
default_scope = "shop"
custom_imports = dict(imports=["shop.parts"])
model = dict(type="Line", sizes=(2, 1))
train_dataloader = dict(batch_size=4, dataset=dict(type="Pairs", size=12),
    sampler=dict(type="DefaultSampler", shuffle=True))
val_dataloader = dict(batch_size=2, dataset=dict(type="Pairs", size=7))
val_evaluator = dict(type="Miss", prefix="line")
optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.2), clip_grad=dict(max_norm=9))
param_scheduler = [dict(type="LinearLR", start_factor=0.5, by_epoch=False, end=3),
    dict(type="MultiStepLR", milestones=[5])]
train_cfg = dict(by_epoch=True, max_epochs=6, val_interval=2, val_begin=3)
default_hooks = dict(checkpoint=dict(type="CheckpointHook", interval=3, save_best="line/error"))
"""
SHOP = """
import torch
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from shop.registry import DATASETS, METRICS, MODELS

@MODELS.register_module()
class Line(BaseModel):
    def __init__(self, sizes):
        super().__init__()
        assert sizes == (2, 1)
        self.layer = torch.nn.Linear(*sizes)

    def forward(self, inputs, data_samples, mode):
        errors = self.layer(torch.stack(inputs))[:, 0] - torch.tensor([s.y for s in data_samples])
        if mode == "loss":
            return {"loss_line": errors.square()}
        return [BaseDataElement(error=abs(error.item())) for error in errors]

@DATASETS.register_module()
class Pairs(torch.utils.data.Dataset):
    metainfo = {"unit": 100}

    def __init__(self, size):
        self.points = torch.randn(size, 2)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return {"inputs": point, "data_samples": BaseDataElement(y=point.sum().item())}

@METRICS.register_module()
class Miss(BaseMetric):
    def process(self, data_batch, data_samples):
        self.results += [sample["error"] for sample in data_samples]

    def compute_metrics(self, results):
        return {"error": max(results), "count": len(results) * self.dataset_meta["unit"]}
"""
REGISTRY = """
import mmengine.registry as root
MODELS, DATASETS, METRICS = (
    root.Registry(parent.name, parent=parent, scope="shop")
    for parent in (root.MODELS, root.DATASETS, root.METRICS)
)
"""
