"""Files and specs that the evaluation tests share."""

import io
import json
import os
import random
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
from PIL import Image

from lab import call, ref

STATS = ["mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l"]
STATS += ["AR@1", "AR@10", "AR@100", "AR_s", "AR_m", "AR_l"]
COCO_FILES = {"type": "coco", "images": "images", "annotations": "truth.json"}
REPLAY = {
    "model": call("toys.scored.Replay"),
    "data": {"test": COCO_FILES, "val_batch_size": 3},
    "eval": {"predict": ref("toys.scored.replay")},
}
IDENTITY = {
    "model": call("torch.nn.Identity"),
    "data": {"test": call("toys.scored.Stored"), "val_batch_size": 2},
}


def shared(path):
    if not os.getenv("SPECGEN_TEST_DATA"):
        pytest.skip("SPECGEN_TEST_DATA does not name the folder with the BCCD files")
    return Path(os.environ["SPECGEN_TEST_DATA"], path)


def score(script, *flags, **options):
    """Test a model that has no weights."""
    torch.save({}, script.lab.folder / "empty.pth")
    return script.run("--test", "empty.pth", *flags, **options)


def refusal(script, *flags):
    torch.save({}, script.lab.folder / "empty.pth")
    return script.fail("--test", "empty.pth", *flags).output


def store(lab, samples):
    torch.save(list(samples), lab.folder / "samples.pt")


def predictions(result):
    return json.loads((result.folder / "test" / "predictions.json").read_text())


def write_coco(lab, truth, found=(), name="truth.json", size=None):
    """The two files, and a blank picture for each image."""
    lab.write(name, json.dumps(truth))
    lab.write("found.json", json.dumps(list(found)))
    (lab.folder / "images").mkdir(exist_ok=True)
    for entry in truth["images"]:
        picture = Image.new("RGB", size or (entry["width"], entry["height"]))
        picture.save(lab.folder / "images" / entry["file_name"])


def coco_file(images, categories):
    """`images` maps each id to its annotations, and `categories` each id to its name."""
    annotations = [
        {"image_id": image_id, "iscrowd": 0, "area": e["bbox"][2] * e["bbox"][3]} | e
        for image_id, entries in images.items()
        for e in entries
    ]
    return {
        "images": [
            {"id": i, "file_name": f"{i}.png", "width": 160, "height": 120}
            for i in images
        ],
        "annotations": [e | {"id": n} for n, e in enumerate(annotations, 1)],
        "categories": [{"id": i, "name": name} for i, name in categories.items()],
    }


def triangle(box):
    x, y, width, height = box
    return [[x, y, x + width, y, x + width / 2, y + height]]


def random_scene(seed, category_ids=(1, 2, 3)):
    """Truth with crowds and empty images, and near misses whose categories are labels."""
    from pycocotools import mask

    rng, images, found = random.Random(seed), {}, []
    for image_id in rng.sample(range(100), 11):
        images[image_id] = []
        for number in range(rng.choice([0, 3, 6]) + 1):
            side, label = rng.choice([10, 45, 100]), rng.randint(1, 3)
            box = [round(rng.uniform(0, 15), 2) for _ in range(2)] + [side + 0.5, side]
            if number:
                entry = {"bbox": box, "category_id": sorted(category_ids)[label - 1]}
                entry |= {"segmentation": triangle(box), "iscrowd": int(number == 5)}
                images[image_id].append(entry)
            for _ in range(2):
                near = [round(v + rng.uniform(0, side / 8), 2) for v in box]
                runs = mask.frPyObjects(triangle(near), 120, 160)[0]
                runs["counts"] = runs["counts"].decode()
                guess = {"image_id": image_id, "category_id": label, "bbox": near}
                score = rng.randint(1, 16) / 16  # Many are tied.
                found.append(guess | {"score": score, "segmentation": runs})
    names = dict(zip(category_ids, ["cat", "dog", "owl"], strict=True))
    return coco_file(images, names), found


def pycocotools_figures(truth_path, results, kind):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    # Given a box, pycocotools takes a mask's area from it; mmdetection drops it too.
    dropped = "bbox" if kind == "segm" else "segmentation"
    results = [{k: v for k, v in r.items() if k != dropped} for r in results]
    with redirect_stdout(io.StringIO()):
        truth = COCO(truth_path)
        scorer = COCOeval(truth, truth.loadRes(results), kind)
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    pairs = zip(STATS, scorer.stats, strict=True)
    return {f"{kind}_{name}": value for name, value in pairs if value != -1}


def assert_includes(metrics, expected, tolerance=2e-5):
    assert expected
    found = {name: metrics.get(name) for name in expected}
    assert found == pytest.approx(expected, abs=tolerance)


def voc_object(name, corners, difficult=0):
    keys = ("xmin", "ymin", "xmax", "ymax")
    box = "".join(f"<{k}>{v}</{k}>" for k, v in zip(keys, corners, strict=True))
    flag = f"<difficult>{difficult}</difficult>"
    return f"<object><name>{name}</name>{flag}<bndbox>{box}</bndbox></object>"


def write_voc(lab, images, split="all"):
    """`images` maps each name to its objects, or to None where it has no XML file."""
    lab.write(f"voc/ImageSets/Main/{split}.txt", "\n".join(images) + "\n")
    (lab.folder / "voc/JPEGImages").mkdir(exist_ok=True)
    for name, objects in images.items():
        Image.new("RGB", (40, 30)).save(lab.folder / f"voc/JPEGImages/{name}.jpg")
        if objects is not None:
            text = f"<annotation>{''.join(objects)}</annotation>"
            lab.write(f"voc/Annotations/{name}.xml", text)
    return {"type": "voc", "root": "voc", "split": split, "classes": ["cat", "dog"]}
