"""How wrong one prediction is, and an image of it beside its truth."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from parts.datasets.class_names import class_names
from parts.datasets.labels import classes_of
from parts.scoring.classification import chosen_class
from parts.scoring.detections import detection_record
from parts.scoring.images import as_picture, class_colours, in_view, with_boxes
from parts.scoring.segmentation import label_map
from runtime.core.names import State
from runtime.features.mistakes.matching import paired_boxes, paired_labels

Verdict = tuple[float, Callable[[], Image.Image]]  # the errors, and how to draw them


def side_by_side(panels: dict[str, Image.Image]) -> Image.Image:
    """Each under its title. Small ones are enlarged."""
    font = ImageFont.load_default(14)
    height = max(224, *(p.height for p in panels.values()))
    sizes = [(round(p.width * height / p.height), height) for p in panels.values()]
    widths = [max(w, int(font.getlength(t))) + 8 for t, (w, _) in zip(panels, sizes)]
    sheet = Image.new("RGB", (sum(widths), height + 28), "white")
    left = 4
    for (title, panel), size, width in zip(panels.items(), sizes, widths, strict=True):
        ImageDraw.Draw(sheet).text((left, 4), title, "black", font)
        sheet.paste(panel.resize(size, Image.Resampling.NEAREST), (left, 24))
        left += width
    return sheet


def shown_input(image: Any) -> Image.Image:
    """Of more than three channels, the first three."""
    if not isinstance(image, Tensor) or image.dim() not in (2, 3):
        found = getattr(image, "shape", type(image).__name__)
        raise ValueError(f"`eval.save_images` draws images, but an input is {found}.")
    image = image.reshape(-1, *image.shape[-2:])
    return in_view(image[:3] if len(image) >= 3 else image[:1])


def judge_class(
    image: Any, scores: Any, target: Any, dataset: Any, ignored: int
) -> Verdict:
    """The errors are how far the best of the other classes is ahead of the true one."""
    found = chosen_class(scores)
    true = found if target is None else chosen_class(target)
    errors = float(found != true)
    scores = torch.as_tensor(scores)
    if target is not None and true == ignored:
        errors = -torch.inf
    elif target is not None and scores.numel() > 1:
        others = scores[torch.arange(len(scores), device=scores.device) != true]
        errors = float(others.max() - scores[true])

    def draw() -> Image.Image:
        names = dict(enumerate(classes_of(dataset)))
        truth = "" if target is None else f"truth: {names.get(true, true)}, "
        title = f"{truth}prediction: {names.get(found, found)}"
        return side_by_side({title: shown_input(image)})

    return errors, draw


def judge_label_map(
    image: Any, prediction: Tensor, target: Any, _: Any, ignored: Sequence[int]
) -> Verdict:
    """The errors are the wrong pixels."""
    found = label_map(prediction).cpu()
    true = found if target is None else torch.as_tensor(target).cpu().view_as(found)
    counted = ~torch.isin(true.long(), torch.tensor(ignored))

    def draw() -> Image.Image:
        colours = class_colours()
        shown = counted[..., None].numpy()
        panels = {"input": shown_input(image)}
        if target is not None:  # What does not count is black.
            panels["truth"] = Image.fromarray(
                colours[true.long().numpy() % 256] * shown
            )
        panels["prediction"] = Image.fromarray(colours[found.long().numpy() % 256])
        return side_by_side(panels)

    return int(((true != found) & counted).sum()), draw


def judge_image(
    _: Any, prediction: Tensor, target: Any, __: Any, white: float = 1
) -> Verdict:
    """The errors are the mean squared difference."""

    def draw() -> Image.Image:
        images = {"truth": target, "prediction": prediction}
        frames = {
            k: torch.cat([*v], -1) if v.dim() == 4 else v
            for k, v in images.items()
            if v is not None
        }
        return side_by_side({k: as_picture(v, 0, white) for k, v in frames.items()})

    return 0 if target is None else float((prediction - target).square().mean()), draw


def draw_boxes(
    image: Tensor, boxes: Any, texts: Sequence[str], colours: dict[int, str]
) -> Image.Image:
    """Only those that have a colour are drawn, the red ones on top."""
    picture = shown_input(image)
    zoom = max(1, 480 / picture.height)
    picture = picture.resize(
        (round(picture.width * zoom), round(picture.height * zoom))
    )
    places = sorted(colours, key=lambda place: colours[place] == "red")
    return with_boxes(
        picture,
        zoom * boxes[places],
        [texts[place] for place in places],
        [colours[place] for place in places],
    )


def judge_boxes(
    image: Tensor,
    found: State,
    target: Any,
    dataset: Any,
    min_score: float,
    least_overlap: float,
) -> Verdict:
    """The errors are the misses, the false alarms and the boxes of a wrong class."""
    has_truth = "boxes" in (target or {})
    truth = dict(target) if has_truth else {"boxes": [], "labels": []}
    truth.pop("to_original", None)  # They are drawn on the image that the model got.
    record = detection_record(0, found, truth)
    pairs = paired_boxes(record, min_score, least_overlap)
    wrong = [p for p in pairs if has_truth and len({*paired_labels(record, p)}) > 1]

    def draw() -> Image.Image:
        names = dict(enumerate(class_names(dataset), 1))
        panels = {}
        colours = {pair: "red" if pair in wrong else "green" for pair in pairs}
        if has_truth:
            texts = [str(names.get(label, label)) for label in record["true_labels"]]
            own = dict.fromkeys(range(len(texts)), "grey")
            own |= {true: c for (true, _), c in colours.items() if true is not None}
            panels["truth (red: missed)"] = draw_boxes(
                image, record["true_boxes"], texts, own
            )
        rows = zip(record["labels"], record["scores"], strict=True)
        texts = [f"{names.get(label, label)} {score:.2f}" for label, score in rows]
        own = {place: c for (_, place), c in colours.items() if place is not None}
        panels["prediction (red: wrong)"] = draw_boxes(
            image, record["boxes"], texts, own
        )
        return side_by_side(panels)

    return len(wrong), draw
