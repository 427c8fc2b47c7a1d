"""A few pictures of coloured boxes, laid out as the projects' datasets are."""

import json
import shutil

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 160, 128
COLOURS = [(220, 40, 40), (40, 220, 40), (40, 40, 220)]


def scene(number):
    """A picture, and for each of its pixels 0 or the number of its box, from 1."""
    random = np.random.default_rng(number)
    marks = np.zeros((HEIGHT, WIDTH), np.uint8)
    boxes = []
    for place in range(1 if number < 3 else 2):
        w, h = random.integers(45, 75), random.integers(50, 110)
        x, y = 80 * place + random.integers(1, 5), random.integers(1, HEIGHT - h)
        if number < 3:  # An untrained DETR finds this one.
            x, y, w, h = WIDTH // 4, HEIGHT // 4, WIDTH // 2, HEIGHT // 2
        elif place == 0:  # And an untrained YOLOX this one.
            x, y, w, h = 27, 27, 53, 53
        marks[y : y + h, x : x + w] = (label := (number + place) % 3) + 1
        boxes.append((label, *map(int, (x, y, w, h))))
    colours = np.array([(120, 120, 120), *COLOURS])[marks]
    return random.normal(colours, 15).clip(0, 255).astype(np.uint8), marks, boxes


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_coco(root, names, count=6, first=0):
    """Instances; and the panoptic and stuff labels, where `names` go beyond 80 things."""
    categories = [
        {"id": number, "name": name, "isthing": int(number <= 80)}
        for number, name in enumerate(names, 1)
    ]
    for part in ("train2017", "val2017"):
        images, objects, panoptic = [], [], []
        for number in range(first, first + count):
            (pixels, marks, boxes), stem = scene(number), f"{number:012}"
            save(root / part / f"{stem}.jpg", pixels)
            save(root / "stuffthingmaps" / part / f"{stem}.png", marks)
            ids = np.stack([marks + 1, marks * 0, marks * 0], -1)
            save(root / "annotations" / f"panoptic_{part}" / f"{stem}.png", ids)
            size = {"width": WIDTH, "height": HEIGHT}
            images.append({"id": number + 1, "file_name": f"{stem}.jpg"} | size)
            shared, segments = {"image_id": number + 1, "iscrowd": 0}, []
            for label, x, y, w, h in boxes:
                own = shared | {"category_id": label + 1, "bbox": [x, y, w, h]}
                outline = [[x, y, x + w, y, x + w, y + h, x, y + h]]
                own |= {"area": w * h // (1 + 3 * label), "segmentation": outline}
                objects.append(own | {"id": len(objects) + 1})
                segments.append(own | {"id": label + 2})
            stuff = {"id": 1, "category_id": len(names), "bbox": [0, 0, WIDTH, HEIGHT]}
            segments.append(shared | stuff | {"area": int((marks == 0).sum())})
            name = {"file_name": f"{stem}.png"}
            panoptic.append(shared | name | {"segments_info": segments})
        for kind, found, known in (
            ("instances", objects, categories[:80]),
            ("panoptic", panoptic, categories),
        ):
            content = {"images": images, "annotations": found, "categories": known}
            path = root / "annotations" / f"{kind}_{part}.json"
            path.write_text(json.dumps(content | {"info": {}}))


def write_videos(root):
    """As YouTube-VIS is once mmdet has converted it: three videos of two frames."""
    write_coco(root, ("person", "giant_panda", "lizard"))
    content = json.loads((root / "annotations/instances_val2017.json").read_text())
    for number, image in enumerate(content["images"]):
        image |= {"video_id": number // 2 + 1, "frame_id": number % 2}
    for entry in content["annotations"]:
        entry["instance_id"] = entry["category_id"]
    for part in ("train", "valid"):
        shutil.copytree(root / "val2017", root / part / "JPEGImages")
        path = root / "annotations" / f"{root.name}_{part}.json"
        path.write_text(json.dumps(content))


def write_voc(root):
    for year in ("VOC2007", "VOC2012"):
        for number in range(6):
            pixels, _, boxes = scene(number)
            save(root / year / "JPEGImages" / f"{number}.jpg", pixels)
            objects = "".join(
                f"<object><name>{('bird', 'boat', 'bus')[label]}</name>"
                f"<difficult>{int(number == 5)}</difficult><bndbox>"
                f"<xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
                "</bndbox></object>"
                for label, x, y, w, h in boxes
            )
            size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
            (labels := root / year / "Annotations").mkdir(exist_ok=True)
            (labels / f"{number}.xml").write_text(f"<a>{size}{objects}</a>")
        (lists := root / year / "ImageSets/Main").mkdir(parents=True)
        (lists / "trainval.txt").write_text("0\n2\n4\n")
        (lists / "test.txt").write_text("\n".join("012345"))


def write_others(root):
    """For a segmentor, a classifier and a restorer."""
    for number in range(6):
        pixels, marks, boxes = scene(number)
        save(root / "images" / f"{number}.jpg", pixels)
        save(root / "marks" / f"{number}.png", marks)
        save(root / "classes" / "abc"[boxes[0][0]] / f"{number}.png", pixels[:, :80])
        save(root / "large" / f"{number}.png", pixels)
        save(root / "small" / f"{number}.png", pixels[::4, ::4])
