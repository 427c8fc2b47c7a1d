# /// script
# requires-python = ">=3.10"
# dependencies = ["hotcoco", "numpy", "pillow>=10.1", "torch>=2.4", "torchvision"]
# ///
"""Train bccd.

    python train.py
    torchrun --nproc-per-node N train.py

Kill it at any time: the same command continues from the last checkpoint, and ends with
the weights of an unbroken run.
Rendered from bccd.yaml. To keep edits of this file, use `specgen render --merge`.
"""

import argparse
import ast
import io
import itertools
import json
import logging
import math
import os
import platform
import random
import re
import shutil
import sys
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from difflib import unified_diff
from functools import cache
from itertools import chain
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from xml.etree import ElementTree

import numpy as np
import torch
from hotcoco import COCO, COCOeval
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.functional import embedding
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader, Dataset, get_worker_info
from torchvision import tv_tensors
from torchvision.models import resnet18
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign
from torchvision.transforms.functional import pil_to_tensor
from torchvision.transforms.v2 import Compose, RandomHorizontalFlip, RandomVerticalFlip
from torchvision.utils import draw_bounding_boxes

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 4):
    sys.exit("This script needs torch 2.4. The spec's `torch` sets an older one.")
sys.path.insert(0, os.getcwd())  # Import from the launch folder, as `python -m` does.


BATCH_SIZE = 2
WORKERS = 0  # changes no result
LR = 0.002
WEIGHT_DECAY = 0.05
LR_WARMUP_ITERS = 50
LR_WARMUP_RATIO = 0.1
GRAD_MAX_NORM = 10
EVAL_EVERY_EPOCHS = 2
EVAL_IOU = 0.5
EVAL_IOU_TYPES = ["bbox"]
EVAL_MAX_DETS = [1, 10, 100]
EVAL_MIN_SCORE = 0.3
EVAL_MODE = "area"
EVAL_PLUS_ONE = False
BEST_METRIC = "bbox_mAP"
BEST_RULE = "greater"
EVAL_SAVE_IMAGES = 8  # changes no result
EVAL_SAVE_PREDICTIONS = True  # changes no result
LOG_EVERY_ITERS = 50  # changes no result

RANK = int(os.getenv("RANK", "0"))
RANKS = int(os.getenv("WORLD_SIZE", "1"))
SOURCE = Path(__file__).read_bytes()  # as it was when this run started
args = argparse.Namespace()  # filled by parse_flags
cleanup = ExitStack()  # what to undo when main ends


def build_model() -> nn.Module:
    return FasterRCNN(
        backbone=BackboneWithFPN(
            backbone=resnet18(),
            in_channels_list=[128],
            out_channels=64,
            return_layers={"layer2": "0"},
        ),
        box_batch_size_per_image=128,
        box_head=TwoMLPHead(in_channels=1600, representation_size=256),
        box_predictor=FastRCNNPredictor(in_channels=256, num_classes=4),
        box_roi_pool=MultiScaleRoIAlign(
            featmap_names=["0"], output_size=5, sampling_ratio=2
        ),
        max_size=256,
        min_size=192,
        rpn_anchor_generator=AnchorGenerator(
            aspect_ratios=[[1.0], [1.0]], sizes=[[16, 32, 48], [64, 96, 128]]
        ),
        rpn_post_nms_top_n_test=200,
        rpn_post_nms_top_n_train=200,
        rpn_pre_nms_top_n_train=600,
    )


def build_train_set() -> Any:
    return VocDataset(
        classes=["RBC", "WBC", "Platelets"],
        root=args.data_root,
        split="train",
        transforms=Compose(
            transforms=[
                RandomHorizontalFlip(),
                RandomVerticalFlip(),
            ],
        ),
        training=True,
    )


def build_val_set() -> Any:
    return VocDataset(
        classes=["RBC", "WBC", "Platelets"],
        root=args.data_root,
        split="val",
    )


def lr_at(base: float, iteration: int, iterations: int) -> float:
    fraction = iteration / iterations
    lr = base * (1 + math.cos(math.pi * fraction)) / 2
    return lr * linear_warmup(iteration, LR_WARMUP_ITERS, LR_WARMUP_RATIO)


def compute_losses(model: Any, batch: Any) -> dict[str, Any]:
    return sum_losses(call_with_batch(model, batch))


def validation_losses(model: Any, batch: Any) -> dict[str, Any]:
    images, targets = batch
    batch = (images, [keep_trainable(target) for target in targets])
    with returning_losses(model):
        return sum_losses(call_with_batch(model, batch))


def train(model: nn.Module) -> nn.Module:
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=LR, weight_decay=WEIGHT_DECAY, fused=args.device != "mps"
    )
    parallel = distribute(model)
    train_set = seeded(build_train_set)
    val_set = seeded(build_val_set)
    classes = with_background(class_names(train_set))
    share_classes(train_set, classes)  # It may join sets that number them differently.
    share_classes(val_set, classes)
    steps = math.ceil(len(train_set) / (BATCH_SIZE * RANKS))  # in an epoch
    best = Best(BEST_METRIC, BEST_RULE)
    state = {"state_dict": model, "optimizer": optimizer, "best": best}
    # Add what else must survive a kill, as in `state["name"] = module`.
    checkpoints = Checkpoints(state, steps, train_set, val_set)
    done = checkpoints.resume(args.epochs * steps)
    log = Log(done, args.epochs * steps, steps, checkpoints.run)

    history = []  # since the last line of the log
    for epoch in range(done // steps, args.epochs):
        model.train()
        batches = train_batches(train_set, epoch, steps)
        for step, batch in enumerate(batches, 1):
            iteration = epoch * steps + step  # It counts from 1, as `step` does.
            lr = lr_at(LR, iteration - 1, args.epochs * steps)
            for group in optimizer.param_groups:
                group["lr"] = lr
            losses = compute_losses(parallel, batch)
            losses["loss"].backward()
            clip_grad_norm_(model.parameters(), GRAD_MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()

            history.append(detached(losses))
            if step % LOG_EVERY_ITERS == 0 or step == steps or args.smoke:
                values = mean_losses(history)
                values["lr"] = optimizer.param_groups[0]["lr"]
                log.write("train", iteration, **values)
                history.clear()

        is_last = epoch + 1 == args.epochs or args.smoke
        if (epoch + 1) % EVAL_EVERY_EPOCHS == 0 or is_last:
            with left_as_it_was(model):
                metrics = evaluate(model, val_set)
            log.write("val", iteration, **metrics)
            if best.improves(metrics):
                checkpoints.save(iteration, is_best=True)
        checkpoints.save(iteration)
        if args.smoke:
            break
    log.write("finished", log.reached, modules=checkpoints.modules.state_dict())
    return model


def predict(model: Any, batch: Any) -> tuple[Any, Any]:
    inputs, targets = split_batch(batch)
    return model(inputs), targets


@torch.no_grad()
def evaluate(model: nn.Module, dataset: Any) -> dict[str, float]:
    copy_from_rank_0(model.buffers())  # Its BatchNorm statistics are the ones saved.
    model.eval()
    means = Means()
    by_index = {}
    pictures = args.work_dir / ("images" if args.test else "eval_visuals")
    for indices, batch in val_batches(dataset):
        predictions, targets = predict(model, batch)
        require_one_each(predictions, indices)
        losses = validation_losses(model, batch)
        means.add(losses, len(indices))
        found = detection_records(indices, predictions, targets)
        refuse_background(found, model)
        by_index |= found
        for index, image, boxes in zip(indices, batch[0], predictions, strict=True):
            if index < EVAL_SAVE_IMAGES:
                save_boxes(pictures, index, image, boxes, dataset, EVAL_MIN_SCORE)
    records = in_dataset_order(by_index)
    if args.test and EVAL_SAVE_PREDICTIONS and RANK == 0:
        text = json.dumps(list(coco_results(records, dataset)), default=float)
        (args.work_dir / "predictions.json").write_text(text)
    metrics = means.result(gather)
    metrics |= score_coco(records, dataset, EVAL_IOU_TYPES, EVAL_MAX_DETS)
    metrics |= score_voc(records, dataset, EVAL_IOU, EVAL_MODE, EVAL_PLUS_ONE)
    return metrics


def in_dataset_order(by_index: dict[int, Any]) -> list[Any]:
    for other in gather(by_index):
        by_index = by_index | other
    return [by_index[index] for index in sorted(by_index)]


def main(argv: Sequence[Any] | None = None) -> nn.Module:
    """Takes the flags as a list, and gives the model."""
    if argv is not None and Path(__file__).read_bytes() != SOURCE:
        sys.exit(f"{__file__} has changed since it was imported. Reload it.")
    parse_flags(None if argv is None else list(map(str, argv)))
    with cleanup:
        return run().eval()


def run() -> nn.Module:
    cleanup.enter_context(hidden_in_output(without_passwords))  # A flag may be a URL.
    if args.smoke:
        args.work_dir = Path(cleanup.enter_context(TemporaryDirectory()))
    if args.test:
        args.work_dir /= "test"
    args.work_dir.mkdir(parents=True, exist_ok=True)
    set_up_process()
    model = seeded(build_model).to(args.device)
    if args.test:
        checkpoint = read_checkpoint(args.test)
        model.load_state_dict(checkpoint.get("state_dict", checkpoint))
        dataset = seeded(build_val_set)
        warn_of_edits(Modules(["."]), checkpoint)
        share_classes(dataset, checkpoint.get("meta", {}).get("CLASSES", []))
        # An earlier test's images must not mix with these.
        if RANK == 0:
            shutil.rmtree(args.work_dir / "images", ignore_errors=True)
        gather(None)  # The other ranks wait for that.
        metrics = evaluate(model, dataset)
        if RANK == 0:
            metrics = with_values(metrics)
            print("test", json.dumps(metrics))
            (args.work_dir / "metrics.json").write_text(json.dumps(metrics))
            flags = json.dumps(without_passwords(vars(args)), default=str)
            (args.work_dir / "flags.json").write_text(flags)
    else:
        model = train(model)
    if RANKS > 1:
        time.sleep(0.05)  # torch 2.4 deadlocks if gloo is still tidying up.
        dist.destroy_process_group()
    return model


# --- Devices and processes ---


def set_up_process() -> None:
    if args.device == "auto":
        args.device = "cuda" if torch.cuda.is_available() else "cpu"
        if torch.backends.mps.is_available() and RANKS == 1:
            args.device = "mps"
    if args.device == "cuda":
        torch.cuda.set_device(int(os.getenv("LOCAL_RANK", "0")))
    if RANKS > 1:
        store, _, _ = next(dist.rendezvous("env://"))
        # A group must not find the addresses of a dead one, or of an earlier call's.
        attempt = os.getenv("TORCHELASTIC_RESTART_COUNT", "")
        call = store.add(f"{attempt} calls of {RANK}", 1)
        store = dist.PrefixStore(f"{attempt} {call}", store)
        backend = "nccl" if args.device == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=RANK, world_size=RANKS)


def gather(value: Any) -> list[Any]:
    """Every rank's `value`, on every rank."""
    values = [value] * RANKS
    if RANKS > 1:
        dist.all_gather_object(values, value)
    return values


def copy_from_rank_0(tensors: Iterator[Tensor]) -> None:
    if RANKS > 1:
        for tensor in tensors:
            dist.broadcast(tensor.data, 0)


def distribute(model: nn.Module) -> Any:
    if RANKS == 1:
        return model
    parallel = DistributedDataParallel(
        model, gradient_as_bucket_view=args.device == "cuda"
    )
    parallel.broadcast_buffers = False  # `copy_from_rank_0` shares them when needed.
    # DDP regroups gradients after its first pass, which changes how their sums round.
    # With an empty first pass, a resumed run rounds as an unbroken one does.
    if RANKS > 2 and args.device == "cpu":
        parallel.module = nn.Module()
        parallel.module.forward = lambda _: no_loss(model, model.parameters())
        parallel(None).backward()
        parallel.module = model
        model.zero_grad()
    return parallel


# --- Data. All that is random follows from the position, so a resume draws alike. ---


def seeded(build: Callable[[], Any]) -> Any:
    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    return build()


def reseed(*position: int | str) -> None:
    seed = zlib.crc32(repr(position).encode())
    random.seed(seed)
    np.random.seed(seed ^ 1)  # NumPy and torch would draw the same bits from one seed.
    torch.default_generator.manual_seed(seed)  # far quicker than torch.manual_seed
    if get_worker_info() is None and args.device != "cpu":
        getattr(torch, args.device).manual_seed(seed)


@dataclass
class Reader(Dataset):
    """Turns a job, a seed and some indices, into the same samples in any worker."""

    dataset: Any

    def __getitem__(self, job: tuple[str, Any]) -> list[Any]:
        seed, indices = job
        reseed(seed)
        return [self.dataset[index] for index in indices]


def moved(value: Any, device: str) -> Any:
    if hasattr(value, "to"):
        return value.to(device, non_blocking=device == "cuda")
    if isinstance(value, Mapping):
        return {key: moved(item, device) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        rebuild = getattr(value, "_make", type(value))  # A named tuple has `_make`.
        return rebuild([moved(item, device) for item in value])
    return value


LOADERS = {}  # by the id of their dataset, so that workers stay between passes


def load(dataset: Any, jobs: list[tuple[str, Any]]) -> Iterator[Any]:
    if WORKERS:  # Before Python 3.12, a fork can hang while gloo is busy.
        time.sleep(0.005)
    if id(dataset) not in LOADERS:
        cleanup.callback(LOADERS.clear)
        LOADERS[id(dataset)] = DataLoader(
            Reader(dataset),
            batch_size=None,
            sampler=[],
            num_workers=WORKERS,
            collate_fn=collate_lists,
            pin_memory=args.device == "cuda",
            persistent_workers=WORKERS > 0,
        )
    loader = LOADERS[id(dataset)]
    # A loader's sampler cannot be replaced, so its list is filled for each pass.
    loader.sampler[:] = jobs[:3] if args.smoke else jobs
    return (moved(batch, args.device) for batch in loader)


def train_batches(dataset: Any, epoch: int, steps: int) -> Iterator[Any]:
    """This rank's share of each batch of one epoch."""
    order = np.random.RandomState([args.seed, epoch]).permutation(len(dataset))
    size = BATCH_SIZE * RANKS
    order = np.resize(order, math.ceil(len(order) / RANKS) * RANKS)  # equal shares
    jobs = []
    for step in range(steps):
        share = order[step * size : (step + 1) * size].reshape(RANKS, -1)[RANK]
        jobs.append((f"{args.seed} load {epoch * steps + step} {RANK}", share.tolist()))
    for iteration, batch in enumerate(load(dataset, jobs), epoch * steps):
        reseed(args.seed, iteration, RANK)
        yield batch


def val_batches(dataset: Any) -> Iterator[Any]:
    """This rank's batches. Each sample is scored once, by any number of ranks."""
    indices = range(len(dataset))
    if not indices:
        sys.exit("There is nothing to evaluate: the dataset is empty.")
    batches = [indices[start : start + BATCH_SIZE] for start in indices[::BATCH_SIZE]]
    jobs = [(f"{args.seed} evaluate {batch}", batch) for batch in batches[RANK::RANKS]]
    for (_, indices), batch in zip(jobs, load(dataset, jobs), strict=False):
        reseed(args.seed, "predict", indices.start)
        yield indices, batch


# --- Small helpers ---


@cache
def warn_once(text: str) -> None:
    logging.getLogger("train").warning(f"WARNING: {text}")


# --- Schedules ---


def linear_warmup(iteration: int, length: int, ratio: float) -> float:
    return ratio + (1 - ratio) * iteration / length if iteration < length else 1.0


# --- Datasets ---


def collate_lists(samples: list[Any]) -> Any:
    """One list per field, for samples whose sizes differ."""
    if isinstance(samples[0], dict):
        return {key: [sample[key] for sample in samples] for key in samples[0]}
    if isinstance(samples[0], (list, tuple)):
        return tuple(list(field) for field in zip(*samples, strict=True))
    return (samples,)


def without_background(classes: Sequence[Any]) -> list[str]:
    """A list that opens with the background counts from label 0."""
    names = [str(name) for name in classes]
    return names[1:] if names and names[0].strip("_").lower() == "background" else names


def with_background(names: list[str]) -> list[str]:
    """A list that `without_background` turns into `names`, whatever the first one is."""
    return names if without_background(names) == names else ["__background__", *names]


def class_names(dataset: Any) -> list[str]:
    """The names of labels 1, 2 ... of a dataset, or of the first one that it wraps."""
    if hasattr(dataset, "classes"):
        return without_background(dataset.classes)
    inner = getattr(dataset, "datasets", [getattr(dataset, "dataset", None)])[0]
    return [] if inner is None else class_names(inner)


def read_rgb(path: Path, exif: bool, labelled_size: Any = None) -> Tensor:
    """Three channels from 0 to 1."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file) if exif else file
            if file.size == labelled_size != image.size:
                image = file  # It was labelled as it is stored.
            if image.mode.startswith("I;16"):  # Converting would cut it off at 255.
                return torch.tensor(np.array(image, np.float32)).repeat(3, 1, 1) / 65535
            if image.mode in ("I", "F"):
                raise OSError("its pixels have 32 bits, and so no known white")
            return torch.as_tensor(pil_to_tensor(image.convert("RGB")) / 255)
    except OSError as error:
        raise OSError(f"{path}: {error}") from error


def classes_of(dataset: Any, target_key: str = "") -> list[str]:
    """The class names of a dataset, or of the first one that it wraps."""
    found = [getattr(dataset, "classes", None), getattr(dataset, "CLASSES", None)]
    if isinstance(description := getattr(dataset, "metainfo", None), Mapping):
        found.append(description.get("classes"))  # mmengine's
    numbers = getattr(getattr(dataset, "reader", None), "class_to_idx", None)  # timm's
    if isinstance(numbers, dict) and sorted(numbers.values()) == [*range(len(numbers))]:
        found.append(sorted(numbers, key=numbers.__getitem__))
    columns = getattr(dataset, "features", None)  # Hugging Face's
    if isinstance(columns, dict):
        chosen = [columns[target_key]] if target_key in columns else columns.values()
        listed = [column.names for column in chosen if hasattr(column, "names")]
        if len(listed) == 1:
            found += listed
    for names in found:
        if isinstance(names, (list, tuple, np.ndarray)):
            return [str(name) for name in names]
    wrapped = getattr(dataset, "datasets", [getattr(dataset, "dataset", None)])
    if isinstance(wrapped, list) and wrapped and wrapped[0] is not None:
        return classes_of(wrapped[0], target_key)
    return []


def share_classes(dataset: Any, classes: Sequence[str]) -> None:
    """Number the classes as training did, whatever ids the dataset's own file has."""
    for part in getattr(dataset, "datasets", [dataset]):
        if classes and hasattr(part, "use_classes"):
            part.use_classes(classes)


@dataclass
class Box:
    name: str
    corners: list[float]
    area: float
    iscrowd: bool = False
    difficult: bool = False
    outline: Any = None

    def has_size(self) -> bool:
        return self.corners[2] > self.corners[0] and self.corners[3] > self.corners[1]


@dataclass
class AnnotatedImage:
    path: Path
    image_id: int | str
    source: Path  # the file that lists the boxes
    boxes: list[Box] | None = field(default_factory=list)  # None: not labelled
    size: tuple[float, float] = (1, 0)  # the width and height that the source gives


def require_upright(angle: Any) -> None:
    """CVAT writes a turned box as it was before the turn."""
    if float(angle or 0) % 180:
        raise ValueError(
            f"a box has a rotation of {angle}, and only upright ones count"
        )


def require_objects(images: Sequence[AnnotatedImage]) -> None:
    """Crowds and difficult boxes are neither trained on nor scored."""
    boxes = [box for image in images for box in image.boxes or []]
    left_out = sum(box.iscrowd or box.difficult for box in boxes)
    if 2 * left_out > len(boxes):
        found = f"{images[0].source}: {left_out} of {len(boxes)} objects are left out"
        message = (
            f"{found} as `iscrowd` or `difficult`. Set that to 0 for ordinary ones."
        )
        if left_out == len(boxes):
            sys.exit(message)
        warn_once(message)
    for image in images:
        if not all(
            map(math.isfinite, (c for b in image.boxes or [] for c in b.corners))
        ):
            sys.exit(f"{image.source}: a box of {image.path.name} is not finite.")


def keep_trainable(target: dict[str, Any]) -> dict[str, Any]:
    """Without the boxes that torchvision's detectors cannot learn from."""
    boxes = target["boxes"]
    wanted = (boxes[:, 2:] > boxes[:, :2]).all(1)
    for flag in {"iscrowd", "difficult"} & target.keys():
        wanted &= target[flag] == 0
    return target | {
        key: target[key][wanted] for key in {"boxes", "labels", "masks"} & target.keys()
    }


def as_tv_tensors(image: Any, target: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """By these types, torchvision's transforms know what to move with the image."""
    size = image.shape[-2:]
    boxes = tv_tensors.BoundingBoxes(
        target["boxes"], format="XYXY", canvas_size=(*size,)
    )
    typed = target | {"boxes": boxes}
    if "masks" in target:
        typed["masks"] = tv_tensors.Mask(target["masks"])
    return tv_tensors.Image(image), typed


class BoxDataset(Dataset[Any]):
    """Gives (image, target) as torchvision's detectors take them."""

    def __init__(
        self,
        images: list[AnnotatedImage],
        classes: Sequence[str],
        transforms: Callable[..., Any] | None,
        training: bool,
        exif: bool,
    ) -> None:
        self.images = images
        self.transforms = transforms
        self.training = training
        self.exif = exif
        self.warned = set[str]()
        self.flag = np.array([image.size[0] > image.size[1] for image in images])
        self.use_classes(classes)
        for image in images:
            if not image.path.is_file():
                sys.exit(f"{image.source} names a missing image: {image.path}")
            if training and image.boxes is None:
                sys.exit(f"{image.source} has no annotations to train on.")
        corners = [max(box.corners) for image in images for box in image.boxes or []]
        if corners and max(corners) <= 1:
            sys.exit(f"The boxes of {images[0].source} are fractions, and not pixels.")
        require_objects(images)
        flawed = [
            i.path.name for i in images if not all(b.has_size() for b in i.boxes or [])
        ]
        if flawed and training:
            warn_once(
                f"Training leaves out the boxes of no size in {len(flawed)} images, "
                f"such as {', '.join(flawed[:5])}."
            )

    def use_classes(self, classes: Sequence[str]) -> None:
        names = without_background(classes)
        used = {box.name for image in self.images for box in image.boxes or []}
        if classes and classes[0] in used:  # A first class with boxes is no background.
            names = list(classes)
        self.classes = with_background(names)
        self.labels = {name: label for label, name in enumerate(names, 1)}
        for image in self.images:
            for box in image.boxes or []:
                if box.name not in self.labels:
                    sys.exit(
                        f"{image.source}: the class {box.name!r} of {image.path.name} "
                        f"is not among {self.classes}."
                    )

    def warn(self, kind: str, text: str) -> None:
        """Each kind of fault is named for the first image that has it."""
        if kind not in self.warned:
            warn_once(text)
        self.warned.add(kind)

    def __len__(self) -> int:
        return len(self.images)

    def make_target(self, boxes: list[Box], size: tuple[int, int]) -> dict[str, Any]:
        corners = torch.tensor([box.corners for box in boxes], dtype=torch.float32)
        return {
            "boxes": corners.view(-1, 4),
            "labels": torch.tensor(
                [self.labels[box.name] for box in boxes], dtype=torch.long
            ),
        }

    def __getitem__(self, index: int) -> tuple[Any, dict[str, Any]]:
        entry = self.images[index]
        image = read_rgb(entry.path, self.exif, entry.size)
        height, width = image.shape[-2:]
        boxes = entry.boxes or []
        is_outside = [b.corners[0] >= width or b.corners[1] >= height for b in boxes]
        if boxes and all(is_outside):
            self.warn(
                "outside",
                f"{entry.source}: all boxes of {entry.path} lie outside of it.",
            )
        elif boxes and all(entry.size) and entry.size != (width, height):
            self.warn(
                "size", f"{entry.source} gives another size than {entry.path} has."
            )
        if self.training:
            boxes = [box for box in boxes if not (box.iscrowd or box.difficult)]
        target = self.make_target(boxes, (height, width))
        if self.transforms:
            image, target = self.transforms(*as_tv_tensors(image, target))
        # Plain tensors are quicker, and the transforms are done with their types.
        target = {key: value.as_subclass(torch.Tensor) for key, value in target.items()}
        if self.training:
            target = keep_trainable(target)
        elif entry.boxes is None:
            target = {}
        elif len(target["boxes"]) != len(boxes):
            raise ValueError("The transforms of an evaluation must not drop boxes.")
        else:
            for key in ("area", "iscrowd", "difficult"):
                target[key] = torch.tensor([getattr(box, key) for box in boxes])
        if not self.training and image.shape[-2:] != (height, width):
            target["to_original"] = (width / image.shape[-1], height / image.shape[-2])
        if not self.training and boxes:
            back = target["boxes"] * torch.tensor(target.get("to_original", (1, 1)) * 2)
            if (back - torch.tensor([box.corners for box in boxes])).abs().max() > 2:
                self.warn(
                    "moved", "`transforms` moves boxes, and only a resize is undone."
                )
        return image.as_subclass(torch.Tensor), target | {"image_id": entry.image_id}


def list_voc_images(root: Path, split: Path) -> list[AnnotatedImage]:
    lines = split.read_text("utf-8-sig").splitlines()
    names = [line.strip() for line in lines if line.strip()]
    files = {
        path.stem: path
        for path in sorted((root / "JPEGImages").iterdir())
        if path.suffix.lower() in (".jpg", ".jpeg", ".png", ".bmp")
    }
    numbers = [int(re.sub(r"\D", "", name) or -1) for name in names]
    unique = len(set(numbers) - {-1}) == len(names)
    return [
        AnnotatedImage(
            files.get(name, root / "JPEGImages" / f"{name}.jpg"),
            number if unique else name,
            root / "Annotations" / f"{name}.xml",
            boxes=None,
        )
        for name, number in zip(names, numbers, strict=True)
    ]


def read_voc_boxes(image: AnnotatedImage) -> None:
    root = ElementTree.parse(image.source).getroot()
    image.boxes = []
    width, height = (
        float(root.findtext(f"size/{side}") or 0) for side in ("width", "height")
    )
    image.size = (width, height)
    for entry in root.findall("object"):
        name = entry.findtext("name", "").strip()
        texts = [
            entry.findtext(f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")
        ]
        if None in texts:
            raise ValueError(f"the `bndbox` of a {name} lacks a corner")
        require_upright(entry.findtext("attributes/attribute[name='rotation']/value"))
        x1, y1, x2, y2 = (float(str(text)) for text in texts)
        difficult = entry.findtext("difficult", "").strip().lower() in ("1", "true")
        image.boxes.append(
            Box(name, [x1, y1, x2, y2], (x2 - x1) * (y2 - y1), difficult=difficult)
        )


class VocDataset(BoxDataset):
    """An image's id is the digits in its name where those are unique, else the name."""

    def __init__(
        self,
        root: str,
        split: str,
        classes: Sequence[str],
        transforms: Callable[..., Any] | None = None,
        training: bool = False,
        exif: bool = True,
    ) -> None:
        source = Path(root, "ImageSets", "Main", f"{split}.txt")
        try:
            images = list_voc_images(Path(root), source)
            if training or any(image.source.exists() for image in images):
                for image in images:
                    source = image.source
                    read_voc_boxes(image)
        except (OSError, ValueError, ElementTree.ParseError) as error:
            sys.exit(f"Cannot read {source}: {error}")
        super().__init__(images, classes, transforms, training, exif)


# --- Losses, parameters and wrappers ---


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """A copy of those that a checkpoint holds, such as BatchNorm's statistics."""
    saved = model.state_dict()
    named = model.named_buffers(remove_duplicate=False)
    return {
        k: v.clone() for k, v in named if k in saved and not nn.parameter.is_lazy(v)
    }


def set_buffers(model: nn.Module, values: dict[str, Tensor]) -> None:
    for name, value in values.items():
        buffer = model.get_buffer(name)
        if buffer.shape == value.shape:
            buffer.detach().copy_(value)
        else:  # such as a table that grows with the inputs
            buffer.data = value.to(buffer.device, copy=True)


@contextmanager
def left_as_it_was(model: nn.Module) -> Iterator[None]:
    """Restores modes and buffers: a quantizer, for one, learns in eval mode too."""
    modes = {module: module.training for module in model.modules()}
    buffers = buffers_of(model)
    try:
        yield
    finally:
        model.train(modes[model])
        for module, is_training in modes.items():
            module.training = is_training
        set_buffers(model, buffers)


def scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    }


def call_with_batch(model: Any, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, (list, tuple)) else model(batch)


def reduced_term(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return sum(reduced_term(member) for member in value)
    return value.mean() if isinstance(value, Tensor) else value


def unnested(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """With the entries of a mapping such as `loss_dict` in its place."""
    values: dict[str, Any] = {}
    for name, value in outputs.items():
        is_nested = "loss" in name and isinstance(value, Mapping)
        values |= dict(value) if is_nested else {name: value}
    return values | {name: outputs[name] for name in values if name in outputs}


def sum_losses(outputs: Any) -> dict[str, Any]:
    """The scalars in `outputs`. Unless it has a `loss`, that is the sum of its terms."""
    if isinstance(outputs, Tensor):
        return {"loss": outputs.mean()}
    values = unnested(outputs) if isinstance(outputs, Mapping) else {}
    terms = {
        name: reduced_term(value) for name, value in values.items() if "loss" in name
    }
    if not terms:
        found = list(values) or type(outputs).__name__
        raise ValueError(f"Expected a value with `loss` in its name, but got {found}.")
    if "loss" not in terms:
        terms["loss"] = sum(terms.values())
        for name in values:
            if "loss" in name.lower() and name not in terms:
                warn_once(
                    f"`{name}` is not in the total: that takes a lower-case `loss`."
                )
    return scalars(values) | terms


def no_loss(model: nn.Module, parameters: Iterable[Tensor]) -> Any:
    """0, as a function of `parameters`. A sparse embedding gets a sparse gradient."""
    tables = (nn.Embedding, nn.EmbeddingBag)
    sparse = {m.weight for m in model.modules() if isinstance(m, tables) and m.sparse}
    total: Any = 0
    for parameter in parameters:
        if parameter in sparse:
            first_row = parameter.new_zeros(1, dtype=torch.long)
            parameter = embedding(first_row, parameter, sparse=True)
        total = total + 0 * parameter.sum()
    return total


@contextmanager
def returning_losses(model: nn.Module) -> Iterator[None]:
    """Detectors give losses in train mode only. Layers such as norms stay in eval."""
    layers = (nn.modules.batchnorm._NormBase, nn.MultiheadAttention)
    containers = [
        module
        for module in model.modules()
        if list(module.children()) and not isinstance(module, layers)
    ]
    for module in (model, *containers):
        module.training = True
    yield
    for module in (model, *containers):
        module.training = False


def split_batch(batch: Any) -> tuple[Any, Any]:
    """Inputs and targets. Unlabelled data has None for its targets."""
    if isinstance(batch, Mapping):
        raise TypeError(
            f"A batch has the keys {list(batch)}: set `select` or `eval.predict`."
        )
    if not isinstance(batch, (list, tuple)):
        return batch, None
    return batch[0], batch[1] if len(batch) > 1 else None


def require_one_each(predictions: Any, indices: Sized) -> None:
    is_mapping = isinstance(predictions, Mapping)
    if is_mapping or len(predictions) != len(indices):
        found = f"the keys {list(predictions)}" if is_mapping else len(predictions)
        raise ValueError(
            f"Expected {len(indices)} predictions, one per sample, but got {found}: "
            "set `select.output` or `eval.predict`."
        )


# --- Scorers ---


@dataclass
class Best:
    """The best value of a metric so far. A tie keeps the older one."""

    metric: str
    rule: str
    min_delta: float = 0.0
    score: float | None = None
    waited: int = 0  # evaluations since the last improvement

    def improves(self, metrics: Mapping[str, float]) -> bool:
        if self.metric not in metrics:
            sys.exit(f"Evaluation gives no `{self.metric}`, only {list(metrics)}.")
        value = metrics[self.metric]
        sign = 1 if self.rule == "greater" else -1
        is_better = self.score is None or sign * (value - self.score) > self.min_delta
        self.waited += 1
        if is_better and math.isfinite(value):
            self.score = value
            self.waited = 0
        return self.waited == 0

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self.metric, "score": self.score, "waited": self.waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("metric") == self.metric:
            self.score = state["score"]
            self.waited = state["waited"]


Gather = Callable[[Any], list[Any]]


def alone(value: Any) -> list[Any]:
    """Gathers `value` from all processes, where there is only this one."""
    return [value]


Record = dict[str, Any]


def as_array(value: Any, dtype: Any) -> Any:
    if isinstance(value, Tensor):  # Forcing is slow, even where it changes nothing.
        value = value.numpy(force=value.requires_grad or not value.is_cpu)
    return np.array(value, dtype)


def original_boxes(boxes: Any, target: Mapping[str, Any]) -> Any:
    """The boxes in the pixels of the image as it was before any resizing."""
    corners = as_array(boxes, np.float32).reshape(-1, 4)
    if "to_original" in target:
        corners *= np.tile(target["to_original"], 2)
    return corners


def detection_record(
    index: int, prediction: Mapping[str, Any], target: Mapping[str, Any] | None
) -> Record:
    target = target or {}
    image_id = target.get("image_id", index)
    scores = as_array(prediction["scores"], np.float32)
    labels = prediction.get("labels")
    record = {
        "image_id": image_id.item() if hasattr(image_id, "item") else image_id,
        "boxes": original_boxes(prediction["boxes"], target),
        "scores": scores,
        "labels": as_array([1] * len(scores) if labels is None else labels, np.int64),
    }
    labels = as_array(target["labels"] if "boxes" in target else [], np.int64)
    if (lowest := labels.min(initial=1)) < 1:
        raise ValueError(f"Sample {index} has label {lowest}; labels start at 1.")
    if "boxes" not in target:
        return record
    record["true_boxes"] = original_boxes(target["boxes"], target)
    record["true_labels"] = labels
    record["ignored"] = np.zeros(len(labels), bool)
    for flag in {"iscrowd", "difficult"} & target.keys():
        record["ignored"] |= as_array(target[flag], bool)
    if "area" in target:
        record["area"] = as_array(target["area"], float)
    return record


def detection_records(
    indices: Sequence[int], predictions: Any, targets: Any
) -> dict[int, Record]:
    rows = zip(indices, predictions, targets or [None] * len(indices), strict=True)
    return {row[0]: detection_record(*row) for row in rows}


def scores_background(model: nn.Module) -> bool:
    """torchvision's RetinaNet and FCOS score label 0 too, though they count from 1."""
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    homes = [f"torchvision.models.detection.{name}" for name in ("retinanet", "fcos")]
    return any(kind.__module__ in homes for kind in kinds)


def refuse_background(records: Mapping[int, Record], model: nn.Module) -> None:
    labelled = {index: r["labels"] for index, r in records.items() if "labels" in r}
    wrong = [index for index, labels in labelled.items() if labels.min(initial=1) < 1]
    if wrong and not scores_background(model):
        rule = "labels start at 1. `eval.predict` can shift or drop them"
        raise ValueError(f"The model gives sample {wrong[0]} label 0; {rule}.")


def names_by_label(records: Sequence[Record], dataset: Any) -> dict[int, str]:
    seen = {label for record in records for label in record["true_labels"].tolist()}
    numbers = {label: str(label) for label in sorted(seen)}
    names = dict(enumerate(class_names(dataset), 1))
    highest = max(record["labels"].max(initial=0) for record in records)
    if names and highest > len(names):
        warn_once(f"The model gives label {highest}, but `classes` has {len(names)}.")
    return dict(sorted((numbers | names).items()))


def is_labelled(records: Sequence[Record]) -> bool:
    return all("true_boxes" in record for record in records)


def joined(records: Sequence[Record], key: str) -> Any:
    return np.concatenate([record[key] for record in records])


def as_xywh(boxes: Any) -> Any:
    corners = boxes.astype(float)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def box_iou(a: Any, b: Any, plus_one: bool) -> Any:
    """The first axis holds the 4 corners, and the rest broadcast. In mmdet's float32."""
    extra = np.float32(plus_one)
    width = np.minimum(a[2], b[2]) - np.maximum(a[0], b[0]) + extra
    height = np.minimum(a[3], b[3]) - np.maximum(a[1], b[1]) + extra
    shared = np.maximum(width, 0) * np.maximum(height, 0)
    area_a, area_b = ((c[2] - c[0] + extra) * (c[3] - c[1] + extra) for c in (a, b))
    return shared / np.maximum(area_a + area_b - shared, 1e-6)


class Means:
    """Weighted means by name. Not every batch or rank needs to give every name."""

    def __init__(self, sums_loss: bool = False) -> None:
        self.sums_loss = sums_loss  # Its batches' losses are sums, and so is the set's.
        self.totals: Any = Counter[str]()
        self.counts = Counter[str]()

    def add(self, values: Mapping[str, Any], weight: Any) -> None:
        weight = weight and float(values.get("num_samples", weight))
        for name, value in values.items():
            if name == "loss" and self.sums_loss and weight:
                self.totals[name] += float(value)
            elif name != "num_samples" and weight:
                self.totals[name] += float(value) * weight
                self.counts[name] += weight

    def result(self, gather: Gather = alone) -> dict[str, float]:
        totals = Counter[str]()
        counts = Counter[str]()
        for own_totals, own_counts in gather((self.totals, self.counts)):
            totals.update(own_totals)
            counts.update(own_counts)
        return {name: totals[name] / counts.get(name, 1) for name in totals}


def with_values(metrics: Mapping[str, float]) -> dict[str, float]:
    """A metric without ground truth has none."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def category_ids(dataset: Any) -> Iterator[Any]:
    """For each sample, the ids by label that its own annotation file has, if any."""
    *earlier, last = getattr(dataset, "datasets", [dataset])
    for part in earlier:
        yield from itertools.repeat(getattr(part, "category_by_label", None), len(part))
    yield from itertools.repeat(getattr(last, "category_by_label", None))


def coco_results(records: Iterable[Record], dataset: Any) -> Iterator[Record]:
    """The detections in COCO's results format, with the dataset's own ids."""
    for record, ids in zip(records, category_ids(dataset), strict=False):
        columns = (record["labels"], as_xywh(record["boxes"]), record["scores"])
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for place, (label, box, score) in enumerate(rows):
            if ids and label not in ids:
                continue  # Any number for it could be taken for another category.
            result = {
                "image_id": record["image_id"],
                "category_id": ids[label] if ids else label,
                "bbox": box,
                "score": score,
            }
            if record.get("masks"):
                result["segmentation"] = record["masks"][place]
            yield result


def coco_truth(records: Sequence[Record], names: dict[int, str]) -> Any:
    """Images and annotations are numbered again, so no id of the user's can mislead."""
    images: list[Record] = []
    annotations: list[Record] = []
    for number, record in enumerate(records, 1):
        masks = record.get("true_masks") or record.get("masks")
        height, width = masks[0]["size"] if masks else (1, 1)
        images.append({"id": number, "height": height, "width": width})
        boxes = as_xywh(record["true_boxes"])
        labels = record["true_labels"]
        areas = record.get("area", boxes[:, 2] * boxes[:, 3])
        for place, box in enumerate(boxes.tolist()):
            annotation = {
                "id": len(annotations) + 1,
                "image_id": number,
                "category_id": int(labels[place]),
                "bbox": box,
                "area": float(areas[place]),
                "iscrowd": int(record["ignored"][place]),
            }
            if "true_masks" in record:
                annotation["segmentation"] = record["true_masks"][place]
            annotations.append(annotation)
    truth = COCO()
    categories = [{"id": label, "name": name} for label, name in names.items()]
    truth.dataset = {
        "info": {},
        "images": images,
        "annotations": annotations,
        "categories": categories,
    }
    truth.createIndex()
    return truth


def coco_detections(records: Sequence[Record], iou_type: str) -> Any:
    # Rows of an array load far quicker than mappings.
    counts = [len(record["scores"]) for record in records]
    images = np.arange(1, len(records) + 1).repeat(counts)
    scores = joined(records, "scores")
    labels = joined(records, "labels")
    if iou_type == "bbox":
        boxes = as_xywh(joined(records, "boxes"))
        return np.column_stack([images, boxes, scores, labels])
    masks = [mask for record in records for mask in record["masks"]]
    rows = zip(images.tolist(), labels.tolist(), scores.tolist(), masks, strict=True)
    keys = ("image_id", "category_id", "score", "segmentation")
    return [dict(zip(keys, row, strict=True)) for row in rows]


def coco_mean(values: Any) -> float:
    """COCO marks with -1 what has no ground truth."""
    return float(values[values > -1].mean()) if (values > -1).any() else math.nan


def coco_figures(scorer: Any, names: Sequence[str]) -> dict[str, float]:
    # The axes are IoU, recall (of precision alone), class, object size and cap.
    precision = np.asarray(scorer.eval["precision"])[..., -1]
    recall = np.asarray(scorer.eval["recall"])
    sizes = dict(enumerate("sml", 1))
    caps = dict(enumerate(scorer.params.maxDets))
    figures = {
        "mAP": precision[..., 0],
        "mAP_50": precision[0, ..., 0],
        "mAP_75": precision[5, ..., 0],
        **{f"mAP_{size}": precision[..., i] for i, size in sizes.items()},
        **{f"AR@{cap}": recall[..., 0, i] for i, cap in caps.items()},
        **{f"AR_{size}": recall[..., i, -1] for i, size in sizes.items()},
        **{f"AP/{name}": precision[:, :, i, 0] for i, name in enumerate(names)},
        **{f"AP_50/{name}": precision[0, :, i, 0] for i, name in enumerate(names)},
    }
    return {name: coco_mean(values) for name, values in figures.items()}


def score_coco(
    records: Sequence[Record],
    dataset: Any,
    iou_types: Sequence[str],
    max_dets: Sequence[int],
) -> dict[str, float]:
    if not is_labelled(records):
        return {}
    # COCO breaks ties between scores by image id.
    records = sorted(records, key=lambda r: (type(r["image_id"]) is str, r["image_id"]))
    names = names_by_label(records, dataset)
    metrics: dict[str, float] = {}
    for kind in iou_types:
        with redirect_stdout(io.StringIO()):
            truth = coco_truth(records, names)
            detections = coco_detections(records, kind)
            found = truth.loadRes(detections) if len(detections) else COCO()
            scorer = COCOeval(truth, found, kind)
            scorer.params.maxDets = sorted(max_dets)
            scorer.evaluate()
            scorer.accumulate()
        figures = coco_figures(scorer, list(names.values()))
        metrics |= {f"{kind}_{name}": value for name, value in figures.items()}
    return metrics


def judge_detections(record: Record, iou: float, plus_one: bool) -> tuple[Any, ...]:
    """Labels, scores and verdicts: 1 is right, 0 is wrong, and -1 does not count."""
    order = np.argsort(-record["scores"], kind="stable")
    labels = record["labels"][order]
    verdicts = np.zeros(len(order), np.int8)
    if len(record["true_boxes"]):
        # Where two boxes overlap a detection equally, the one that counts wins.
        truths = np.argsort(record["ignored"], kind="stable")
        boxes = record["boxes"][order]
        true_boxes = record["true_boxes"][truths]
        overlaps = box_iou(boxes.T[:, :, None], true_boxes.T[:, None], plus_one)
        overlaps[labels[:, None] != record["true_labels"][truths]] = -1
        close = np.flatnonzero(overlaps.max(1) >= iou)
        nearest = truths[overlaps[close].argmax(1)]
        verdicts[close[np.unique(nearest, return_index=True)[1]]] = 1
        verdicts[close[record["ignored"][nearest]]] = -1
    return labels, record["scores"][order], verdicts


def average_precision(verdicts: Any, truths: int, mode: str) -> float:
    found = np.cumsum(verdicts[verdicts >= 0])
    recall = found / truths
    precision = found / np.arange(1, len(found) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    if mode == "area":
        return float(np.diff(recall, prepend=0) @ envelope)
    # These levels carry mmdet's rounding (0.30000000000000004), as published scores do.
    reached = np.searchsorted(recall, np.arange(11) * 0.1)
    return float(np.append(envelope, 0)[reached].mean())


def score_voc(
    records: Sequence[Record], dataset: Any, iou: float, mode: str, plus_one: bool
) -> dict[str, float]:
    if not is_labelled(records):
        return {}
    judged = [judge_detections(record, iou, plus_one) for record in records]
    labels, scores, verdicts = (
        np.concatenate(column) for column in zip(*judged, strict=True)
    )
    true_labels = np.concatenate([r["true_labels"][~r["ignored"]] for r in records])
    details: dict[str, float] = {}
    for label, name in names_by_label(records, dataset).items():
        own = np.flatnonzero(labels == label)
        ranked = verdicts[own[np.argsort(-scores[own], kind="stable")]]
        truths = int((true_labels == label).sum())
        details |= {f"gts/{name}": truths, f"dets/{name}": len(own)}
        if truths:
            details[f"recall/{name}"] = int((ranked == 1).sum()) / truths
            details[f"AP/{name}"] = average_precision(ranked, truths, mode)
    precisions = [value for name, value in details.items() if name.startswith("AP/")]
    return {"mAP": float(np.mean(precisions)) if precisions else math.nan} | details


def as_picture(image: Tensor, low: float = 0.0, high: float = 1.0) -> Image.Image:
    pixels = (image.detach().cpu().float() - low) * (255 / (high - low))
    pixels = pixels.reshape(-1, *pixels.shape[-2:]).permute(1, 2, 0).squeeze(2)
    return Image.fromarray(pixels.clamp(0, 255).round().byte().numpy())


def in_view(image: Tensor) -> Image.Image:
    """A normalised image is stretched back between black and white."""
    black = min(float(image.min()), 0)
    white = max(float(image.max()), 1)
    return as_picture(image, black, white).convert("RGB")


def save_picture(picture: Image.Image, folder: Path, name: str) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    picture.save(folder / f"{name}.png")
    return f"{folder.name}/{name}.png"


def class_colours() -> Any:
    return np.random.RandomState(0).randint(48, 256, (256, 3), np.uint8)


def with_boxes(
    picture: Image.Image, boxes: Any, texts: list[str], colours: list[Any]
) -> Image.Image:
    if not texts:
        return picture
    # torchvision refuses a box whose corners are the wrong way round.
    corners = torch.as_tensor(boxes).view(-1, 2, 2).sort(1).values.flatten(1)
    drawn = draw_bounding_boxes(
        pil_to_tensor(picture), corners, texts, colours, width=2
    )
    return Image.fromarray(drawn.permute(1, 2, 0).numpy())


def save_boxes(
    folder: Path,
    index: int,
    image: Tensor,
    found: Mapping[str, Any],
    dataset: Any,
    min_score: float,
) -> None:
    record = detection_record(index, found, None)
    order = np.argsort(record["scores"])  # The best is drawn last, on top.
    shown = order[record["scores"][order] >= min_score]
    names = dict(enumerate(class_names(dataset), 1))
    labels = record["labels"][shown]
    rows = zip(labels.tolist(), record["scores"][shown], strict=True)
    texts = [f"{names.get(label, label)} {score:.2f}" for label, score in rows]
    colours = list(map(tuple, class_colours()[labels % 256].tolist()))
    picture = with_boxes(in_view(image), record["boxes"][shown], texts, colours)
    is_named = hasattr(dataset, "picture_name")
    path = folder / (dataset.picture_name(index) if is_named else f"{index:06}")
    save_picture(picture, path.parent, path.name)


# --- Flags, logs and checkpoints. Code from here on changes no result. ---


def parse_flags(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add = parser.add_argument
    add("--data-root", type=str, default="data/BCCD", help="%(default)s")
    add("--epochs", type=int, default=6, help="%(default)s")
    add("--work-dir", type=Path, default="work_dirs/bccd", help="folder of the run")
    add("--seed", type=int, default=0, help="everything random follows from it")
    add("--device", default="auto", choices=["auto", "cpu", "cuda", "mps"])
    add("--resume-from", type=Path, help="resume from here, even after a change")
    add("--fresh", action="store_true", help="move the old run aside, and start over")
    add("--smoke", action="store_true", help="a short trial in a temporary folder")
    add("--test", type=Path, help="score this checkpoint, and train nothing")
    if tested := parser.parse_args(argv).test:
        flags = flags_in(read_checkpoint(tested))
        flags = usable_flags(parser, parser.parse_args(argv), flags)
        parser.set_defaults(**flags)
        print(f"Unless they are given, these flags are the tested run's: {flags}")
    vars(args).update(vars(parser.parse_args(argv)))
    if args.fresh and args.resume_from:
        parser.error("Give --fresh or --resume-from, and not both.")
    if not (args.epochs >= 1):
        parser.error("--epochs must be at least 1")


def detached(losses: dict[str, Any]) -> dict[str, Any]:
    """Losses wait on their device until a line of the log is due, so no step stalls."""
    values = scalars(losses)
    values.pop("num_samples", None)
    return {
        k: v.detach().clone() if torch.is_tensor(v) else v for k, v in values.items()
    }


def mean_losses(history: list[dict[str, Any]]) -> dict[str, float]:
    numbers = [(name, float(step[name])) for step in history for name in step]
    by_name = defaultdict(list)
    for name, number in chain(*gather(numbers)):
        if "loss" in name and not math.isfinite(number):
            sys.exit(f"`{name}` is {number}. The last checkpoint is untouched.")
        by_name[name].append(number)
    return {name: sum(own) / len(own) for name, own in by_name.items()}


class Log:
    """Prints lines, and adds them to train.log.json. After a kill, steps repeat."""

    def __init__(self, done: int, last: int, steps: int, run: dict[str, Any]) -> None:
        self.done = done
        self.last = last
        self.steps = steps
        self.started = time.monotonic()
        flags = without_passwords(vars(args))
        script = [__file__, zlib.crc32(SOURCE)]
        self.write(
            "start",
            done,
            script=script,
            flags=flags,
            best=[BEST_METRIC, BEST_RULE],
            **run,
        )

    def write(self, mode: str, step: int, /, **values: Any) -> None:
        self.reached = step
        if RANK > 0:
            return
        if mode == "val":
            values = with_values(values)
            own_file("metrics.json").write_text(json.dumps(values))
        record = {"mode": mode, "epoch": math.ceil(step / self.steps), "step": step}
        with own_file("train.log.json").open("a") as file:
            print(json.dumps(record | values, default=str), file=file)
        values = {name: value for name, value in values.items() if "/" not in name}
        words = [f"{k} {v:.4g}" for k, v in values.items() if isinstance(v, float)]
        if mode == "train":
            pace = (time.monotonic() - self.started) / (step - self.done)
            words.append(f"{pace * (self.last - step) / 60:.1f} minutes left")
        place = f"{mode} epoch {record['epoch']}  step {step}/{self.last}"
        print(time.strftime("%X"), place, *words, sep="  ", flush=True)


def read_checkpoint(path: Path) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # noqa: BLE001 - A damaged file can raise anything.
        sys.exit(f"Cannot read {path}: {error!r}")


def describe_run(datasets: Sequence[Any]) -> dict[str, Any]:
    """A run resumes by itself only while this, its flags and its modules are the same."""
    code = SOURCE.decode("utf-8-sig").partition("\n# --- Flags")[0]
    code = re.sub(r"(?m)^\w+ = .*# changes no result", "", code)
    facts = []
    for key, dataset in zip(["data.train", "data.val"], datasets, strict=False):
        facts.append(f"samples in {key}: {len(dataset)}")
        facts.append(f"classes of {key}: {classes_of(dataset)}")
    lines = ast.unparse(bare_code(code)).splitlines()
    return {"code": lines, "datasets": facts, "ranks": RANKS}


def scoring(experiment: list[str]) -> list[str]:
    """The parts of an experiment that say how a model is scored, and on what."""
    marks = (
        "def build_val_set(",
        "def evaluate(",
        "samples in data.val",
        "classes of data.val",
        "flags ",
    )
    parts = re.split(r"\n(?=\S)", "\n".join(experiment))
    return [
        p for p in parts if p.startswith(marks) or re.match("EVAL_(?!EVERY|START)", p)
    ]


OWN_FILES = r"(latest|best|(epoch|iter)_\d+)\.pth|(train\.log|metrics|status)\.json|(eval_)?visuals"


@cache
def lock_file() -> int:
    lock = os.open(args.work_dir / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    cleanup.callback(os.close, lock)
    cleanup.callback(lock_file.cache_clear)
    return lock


def own_file(name: str) -> Path:
    """A path to write to. Once the lock's file is gone, another job may have the folder."""
    lock = args.work_dir / ".lock"
    if not (lock.exists() and os.path.samestat(lock.stat(), os.fstat(lock_file()))):
        sys.exit(f"{args.work_dir} was deleted or moved while this job ran.")
    return args.work_dir / name


def claim_work_dir() -> None:
    lock = lock_file()
    try:
        os.lockf(lock, os.F_TLOCK, 0)  # It lasts until it is closed, or a kill.
    except (BlockingIOError, PermissionError):
        sys.exit(f"{args.work_dir} is in use by {os.read(lock, 99).decode().strip()}.")
    except (AttributeError, OSError):
        print(f"WARNING: {args.work_dir} has no locks. Start no second job in it.")
    os.write(lock, f"process {os.getpid()} on {platform.node()}".ljust(99).encode())
    # A launcher that restarts the job repeats its flags, and --fresh with them.
    counts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    if args.fresh and all(os.getenv(name, "0") == "0" for name in counts):
        aside = args.work_dir / f"replaced_{time.time_ns()}"
        aside.mkdir()
        for path in list(args.work_dir.iterdir()):
            if re.fullmatch(OWN_FILES, path.name):
                path.rename(aside / path.name)
        if (args.work_dir / "test/metrics.json").exists():
            (args.work_dir / "test").rename(aside / "test")
        print(f"The old run is now in {aside}.")


class Checkpoints:
    """Saves and restores each part of `state`. They all have a state_dict."""

    def __init__(self, state: dict[str, Any], steps: int, *datasets: Any) -> None:
        self.state = state
        self.steps = steps
        self.latest = args.work_dir / "latest.pth"
        harmless = ["work_dir", "device", "resume_from", "fresh", "smoke", "test"]
        self.flags = {
            k: v for k, v in without_passwords(vars(args)).items() if k not in harmless
        }
        self.run = describe_run(datasets)
        self.experiment = [*self.run["code"], *self.run["datasets"]]
        self.experiment += [f"flags {self.flags}", f"{RANKS} ranks"]
        self.modules = Modules(["."])
        names = {p: name for name, p in state["state_dict"].named_parameters()}
        self.layout: Any = [type(state["optimizer"]).__name__]  # what its state fits
        for group in state["optimizer"].param_groups:
            own = [(names.get(p), p.data.stride()) for p in group["params"]]
            self.layout.append(own)
        modules = nn.ModuleList(p for p in state.values() if isinstance(p, nn.Module))
        trained = {p for g in state["optimizer"].param_groups for p in g["params"]}
        if not trained <= set(modules.parameters()):
            sys.exit(
                "A resume would reset a trained parameter. Add its module to `state`."
            )
        self.classes = with_background(class_names(datasets[0]))
        if RANK == 0:
            claim_work_dir()

    def save(self, iteration: int, is_best: bool = False) -> None:
        model = self.state["state_dict"]
        if not all(p.isfinite().all() for p in model.parameters() if p.requires_grad):
            sys.exit("The weights are not finite. The last checkpoint is untouched.")
        copy_from_rank_0(model.buffers())  # as a resumed run would have them
        checkpoint = {name: part.state_dict() for name, part in self.state.items()}
        if RANK > 0:
            return
        checkpoint["meta"] = {"epoch": iteration // self.steps, "iter": iteration}
        checkpoint["meta"]["CLASSES"] = self.classes
        checkpoint["experiment"] = self.experiment
        checkpoint["modules"] = self.modules.state_dict()
        checkpoint["layout"] = self.layout
        checkpoint["flags"] = self.flags
        checkpoint["resumed_from"] = str(args.resume_from)
        path = args.work_dir / "best.pth" if is_best else self.latest
        unfinished = own_file("latest.tmp")
        with unfinished.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)  # A kill leaves the old file or the new one.

    def resume(self, last: int) -> int:
        """Load the last checkpoint, if there is one. Gives the iterations done."""
        own = [self.latest, args.work_dir / "best.pth"]
        path = gather(next(filter(Path.exists, own), args.resume_from))[0]
        if not path:
            return 0
        checkpoint = read_checkpoint(path)
        remedy = "Give another --work-dir, or --fresh to move that run aside"
        if "experiment" not in checkpoint:
            sys.exit(f"{path} needs `script: full`, or is no checkpoint. {remedy}.")
        is_named = args.resume_from and args.resume_from.resolve() == path.resolve()
        # A run that began with --resume-from continues when that command is repeated.
        is_repeat = str(args.resume_from) == checkpoint["resumed_from"]
        if args.resume_from and not (is_named or is_repeat):
            sys.exit(f"That would overwrite {path}. Give another --work-dir.")
        lines = unified_diff(checkpoint["experiment"], self.experiment, n=0)
        changes = "".join(f"{line}\n" for line in list(lines)[2:] if line[0] != "@")
        for name in self.modules.changed_since(checkpoint["modules"]):
            changes += f"{name} has changed\n"
        if changes and not is_named:
            remedy += f", or --resume-from {path} to continue"
            sys.exit(f"The experiment has changed:\n{changes}{remedy}.")
        if changes:
            print(f"Continuing after these changes:\n{changes}")
        if checkpoint["layout"] != self.layout:
            sys.exit("Another optimizer, or other parameters, need `script: full`.")
        if changes:  # The new learning rate wins.
            ours = self.state["optimizer"].state_dict()
            checkpoint["optimizer"]["param_groups"] = ours["param_groups"]
        is_comparable = scoring(checkpoint["experiment"]) == scoring(self.experiment)
        if not (is_comparable and (args.work_dir / "best.pth").exists()):
            checkpoint.pop("best", None)  # That score is not this folder's to beat.
        done = checkpoint["meta"]["epoch"] * self.steps
        if changes and done >= last:
            sys.exit(f"{path} has nothing left to train under these changes.")
        for name, part in self.state.items():
            if name in checkpoint:
                part.load_state_dict(checkpoint[name])
        if path != self.latest:
            self.save(done)  # From now on, this folder has the run.
        return done


# --- Checks and records, which change no result ---


def imported_files() -> list[Path]:
    """The sources of the modules that are imported, but for installed ones."""
    modules = list(sys.modules.values())
    names = [str(getattr(each, "__dict__", {}).get("__file__")) for each in modules]
    library = re.compile(r"(site|dist)-packages|/lib/python3")
    own = [name for name in names if name.endswith(".py") and not library.search(name)]
    return [Path(os.path.abspath(name)) for name in own]


def late_imports(name: str, source: bytes) -> Iterator[str]:
    """The files that a module's functions import, which only a worker may ever do."""
    pattern = r"(?m)^[ \t]+(?:from|import) (\.?)(\w[\w.]*)"
    for dot, module in re.findall(pattern, source.decode(errors="replace")):
        package = Path(name).parent if dot else Path()
        yield f"{package.joinpath(*module.split('.')).as_posix()}.py"


def bare_code(source: bytes | str) -> ast.Module:
    """Without comments, docstrings and layout."""
    tree = ast.parse(source)
    definitions = (ast.ClassDef, ast.FunctionDef)
    blocks: list[Any] = [tree]
    while blocks:
        block = blocks.pop()
        if ast.get_docstring(block, clean=False) is not None:
            del block.body[0]
        blocks += [node for node in block.body if isinstance(node, definitions)]
    return tree


def sources_first_seen() -> dict[Path, bytes]:
    """By this process, in which a notebook may import several scripts."""
    sources: dict[Path, bytes] = vars(sys).setdefault("watched_sources", {})
    for path in filter(Path.is_file, imported_files()):
        sources.setdefault(path, path.read_bytes())
    return sources


FIRST_SOURCES = sources_first_seen()


def require_current(path: Path, source: bytes) -> None:
    """A notebook keeps running the code that it has imported."""
    if FIRST_SOURCES.setdefault(path, source) != source:
        sys.exit(f"{path} has changed since it was imported. Restart Python.")


class Modules:
    """Checksums of the modules below `folders` that the run has imported, by path."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.folders = [Path(os.path.abspath(folder)) for folder in folders]
        self.sources: dict[str, bytes] = {}  # as this process has first seen them
        self.of_code: dict[int, int] = {}  # by that of the bytes, since parsing is slow
        self.notice_imports()

    def notice_imports(self) -> None:
        for path in set(imported_files()) - {Path(os.path.abspath(__file__))}:
            if path.name == "train.py" and path.with_name("manifest.json").exists():
                continue  # It is the script of another experiment.
            if folder := next(filter(path.is_relative_to, self.folders), None):
                self.watch(path.relative_to(folder).as_posix())

    def watch(self, name: str) -> None:
        for path in (folder / name for folder in self.folders):
            if name not in self.sources and path.is_file():
                self.sources[name] = path.read_bytes()
                require_current(path, self.sources[name])
                for late in late_imports(name, self.sources[name]):
                    self.watch(late)

    def checksums(self, name: str) -> list[int]:
        source = self.sources.get(name, b"")
        of_bytes = zlib.crc32(source)
        if of_bytes not in self.of_code:
            with suppress(SyntaxError):  # It may never be imported.
                source = ast.unparse(bare_code(source)).encode()
            self.of_code[of_bytes] = zlib.crc32(source)
        return [of_bytes, self.of_code[of_bytes]]

    def changed_since(self, saved: dict[str, Any]) -> list[str]:
        self.of_code.update(saved.values())
        for name in saved:  # The run may import some of them only later.
            self.watch(name)
        changed = [name for name in saved if self.checksums(name)[1] != saved[name][1]]
        return changed if self.folders else []

    def state_dict(self) -> dict[str, list[int]]:
        self.notice_imports()
        return {name: self.checksums(name) for name in sorted(self.sources)}


def warn_of_edits(modules: Modules, checkpoint: dict[str, Any]) -> None:
    run = checkpoint.get("run") if "flags" in checkpoint else {}  # or another tool's
    saved = (checkpoint if run is None else run).get("modules", {})
    if changed := modules.changed_since(saved):
        warn_once(f"{changed} have changed since the checkpoint's run.")


def flags_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The seed and the vars of the run that saved it, by their names in `args`."""
    if "flags" in checkpoint:
        return dict(checkpoint["flags"])
    run = checkpoint.get("run", {})
    flags = {k[2:].replace("-", "_"): v for k, v in run.get("flags", {}).items()}
    for key, value in run.get("settings", {}).items():
        if key == "seed" or key.startswith("vars."):
            flags[key.removeprefix("vars.")] = value
    return flags


HIDDEN = "***"
URL_PASSWORD = re.compile(
    r"(://[^/\s:@]*:(?!\d*/)|https?://(?=[\w-]{20,}@))([^\s'\"@]+(?:@[^/\s'\"@]*)*)@"
)


def without_passwords(value: Any) -> Any:
    """In any nesting of lists and dicts, the password of each URL is hidden."""
    if isinstance(value, dict):
        return {key: without_passwords(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_passwords, value))
    if isinstance(value, (str, os.PathLike)):
        return URL_PASSWORD.sub(rf"\1{HIDDEN}@", str(value))
    return value


def usable_flags(
    parser: argparse.ArgumentParser, given: argparse.Namespace, saved: dict[str, Any]
) -> dict[str, Any]:
    """A run's flags, but for those that it has saved without their secrets."""
    for name, value in saved.items():
        default = parser.get_default(name)
        pattern = ".*".join(map(re.escape, str(value).split(HIDDEN)))
        is_unknown = HIDDEN in str(value) and not re.fullmatch(pattern, str(default))
        if is_unknown and getattr(given, name, None) == default:
            parser.error(f"The run had {name} {value}. Give it with its secret.")
    return {name: value for name, value in saved.items() if HIDDEN not in str(value)}


class DiscreetStream:
    """Stands in for stdout or stderr, so that no print or traceback shows a secret."""

    def __init__(self, stream: Any, hide: Callable[[str], str]) -> None:
        self.stream = stream
        self.hide = hide

    def write(self, text: str) -> Any:
        return self.stream.write(self.hide(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def hidden_in_output(hide: Callable[[str], str]) -> Iterator[None]:
    sys.stdout = out = DiscreetStream(sys.stdout, hide)
    sys.stderr = err = DiscreetStream(sys.stderr, hide)
    yield  # After an error they stay, since its traceback is still to come.
    sys.stdout = out.stream
    sys.stderr = err.stream


if __name__ == "__main__":
    main()
