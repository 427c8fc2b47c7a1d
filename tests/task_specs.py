"""Small files in each built-in format, and a spec for each task that trains on them."""

import numpy as np
from PIL import Image

from lab import BASE, ROOT, call, changed, ref

STARTERS = ROOT / "templates/starters"
NAMES = ["blue", "green", "red"]
FLIP = call("torchvision.transforms.v2.RandomHorizontalFlip")
JITTER = call("torchvision.transforms.v2.ColorJitter", brightness=0.2)
HOLDOUT = {"type": "holdout", "fraction": 0.3, "with": {"transform": None}}


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)


def write_table(folder, name="labels.csv", size=24, seed=0):
    """Images of one colour each, with labels of every kind. Gives the rows."""
    draw, rows = np.random.RandomState(seed), []
    for number in range(size):
        colour = draw.permutation([230, draw.choice([40, 170]), 40]) - number
        save(folder / f"images/{seed}_{number}.png", np.tile(colour, (4, 4, 1)))
        bright = dict(zip(NAMES, colour[::-1] > 127, strict=True))
        row = {"image": f"images/{seed}_{number}.png", "patient": number // 2}
        row |= {"colour": NAMES[colour[::-1].argmax()], "level": colour[0] / 100}
        row |= {"tags": "|".join(key for key in bright if bright[key])}
        rows.append(row | {key: int(value) for key, value in bright.items()})
    lines = [",".join(map(str, cells)) for cells in [rows[0], *map(dict.values, rows)]]
    (folder / name).write_text("\n".join(lines) + "\n")
    return rows


def write_masks(folder, size=12, masks="masks", suffix=""):
    draw = np.random.RandomState(0)
    for number in range(size):
        image = draw.randint(0, 256, (8, 10, 3))
        save(folder / f"images/{number}.png", image)
        save(folder / f"{masks}/{number}{suffix}.png", 255 * (image[..., 0] > 150))


def write_yolo(folder, size=8, images="images/train", labels="labels/train"):
    """The last image is background."""
    draw = np.random.RandomState(0)
    (folder / labels).mkdir(parents=True, exist_ok=True)
    for number in range(size):
        image = draw.randint(0, 60, (48, 48, 3))
        left, top = draw.randint(0, 30, 2)
        if number < size - 1:
            image[top : top + 12, left : left + 16, number % 2] = 255
            box = np.array([left + 8, top + 6, 16, 12]) / 48
            line = " ".join(map(str, [number % 2, *box.round(6)]))
            (folder / labels / f"{number}.txt").write_text(f"{line}\n")
        save(folder / images / f"{number}.png", image)
    (folder / "data.yaml").write_text(f"train: {images}\nnames: [red, green]\n")


def table(label, file="labels.csv", **more):
    return {"type": "csv", "file": file, "image": "image", "label": label} | more


def on_a_table(lab, label, outputs, kind, **more):
    write_table(lab.folder)
    changes = {"model": call("toys.tasks.Colours", outputs=outputs)}
    changes |= {"optimizer": {"type": "SGD", "lr": 0.2}}
    changes |= {"data__train": table(label, transform=JITTER, **more)}
    changes |= {"data__val": HOLDOUT, "eval": {"type": kind, "save_best": "auto"}}
    return changed(BASE, changes)


def binary(lab):
    write_table(lab.folder, "other.csv", size=9, seed=1)
    folds = {"type": "holdout", "folds": 3, "fold": 1, "group": "patient"}
    return changed(
        on_a_table(lab, "red", 1, ["binary", "loss"]),
        {
            "data__val": folds | {"with": {"transform": None}},
            "data__val_sets": {"other": table("red", "other.csv")},
            "data__balance": True,
            "eval__save_best": "other.loss",
        },
    )


def multilabel(lab):
    spec = on_a_table(lab, "tags", 3, "multilabel", separator="|")
    return changed(spec, {"data__balance": 0.5, "data__workers": 1})


def regression(lab):
    return on_a_table(lab, "level", 1, "regression") | {
        "optimizer": {"type": "SGD", "lr": 0.05}
    }


def segmentation(lab):
    write_masks(lab.folder)
    masks = {"type": "masks", "images": "images", "masks": "masks", "values": [0, 255]}
    return changed(
        BASE,
        {
            "model": call("toys.tasks.painter", outputs=1),
            "loss": ref("toys.tasks.two_terms"),
            "activation_checkpointing": ["Block"],
            "data__train": masks | {"transform": FLIP},
            "data__val": HOLDOUT,
            "eval": {"type": ["miou", "loss"], "num_classes": 1, "save_best": "mDice"},
        },
    )


def detection(lab):
    write_yolo(lab.folder)
    return changed(
        BASE,
        {
            "python_path": [str(STARTERS / "detection")],
            "model": call("model.CenterDetector", num_classes=2, width=4),
            "forward": "loss_dict",
            "optimizer": {"type": "AdamW", "lr": 0.01},
            "data__train": {"type": "yolo", "file": "data.yaml", "transform": FLIP},
            "data__val": HOLDOUT,
            "data__batch_size": 2,
            "eval": {"type": "coco", "save_predictions": True},
        },
    )


def text(lab):
    return changed(
        BASE,
        {
            "model": call("toys.tasks.Bigram"),
            "forward": "loss_dict",
            "data__train": call("toys.tasks.Texts", size=30),
            "data__val": {"type": "holdout", "fraction": 0.3},
            "data__collate": ref("toys.tasks.padded"),
            "accumulate": 2,
            "eval": {"type": "perplexity", "save_best": "auto"},
        },
    )


TASKS = {
    make.__name__: make
    for make in (binary, multilabel, regression, segmentation, detection, text)
}
