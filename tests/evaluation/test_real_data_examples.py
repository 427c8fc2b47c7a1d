"""Shortened forms of the examples on real data."""

import pytest
from scoring_cases import predictions, shared

from examples.cell_crops import write_crops
from lab import ROOT

pytestmark = pytest.mark.slow


def example(lab, name):
    return lab.render(ROOT / f"spec/examples/{name}.yaml")


def small_bccd(lab, train, val):
    source, root = shared("data/BCCD"), lab.folder / "BCCD"
    for split, count in (("train", train), ("val", val)):
        listing = f"ImageSets/Main/{split}.txt"
        names = (source / listing).read_text().split()[:count]
        lab.write(f"BCCD/{listing}", "\n".join(names))
    for name in ("JPEGImages", "Annotations"):
        (root / name).symlink_to(source / name)
    return root


def test_bccd_learns_to_find_cells(lab):
    flags = ["--data-root", small_bccd(lab, 205, 20), "--epochs", 1]
    script = example(lab, "bccd")
    result = script.run(*flags)
    assert result.metrics["AP/RBC"] > 0.5
    assert result.metrics["bbox_mAP"] > 0.15
    assert len(list(result.folder.glob("eval_visuals/*.png"))) == 8
    tested = script.run(*flags, "--test", result.folder / "best.pth", ranks=2)
    assert tested.test_metrics == pytest.approx(result.metrics, abs=1e-9)
    assert {entry["category_id"] for entry in predictions(tested)} <= {1, 2, 3}


def test_super_resolution_beats_bicubic(lab):
    result = example(lab, "super_resolution").run("--iters", 300)
    bicubic, learned = result.column("psnr", "val")
    assert learned > bicubic + 0.3


def test_a_classifier_trains_on_an_image_folder(lab):
    root = small_bccd(lab, 40, 10)
    for split in ("train", "val"):
        write_crops(root, split, lab.folder / "data/cells")
    result = example(lab, "finetune").run(
        "--size", 32, "--epochs", 3, "--no-pretrained"
    )
    first, *_, last = result.column("loss")
    assert last < first
    assert result.metrics["top1"] > 0.9
    assert not result.weights["bn1.running_mean"].any()
