"""Shortened forms of the examples on real data."""

import pytest
from scoring_cases import predictions, shared

from examples.bccd_formats import write_masks, write_yolo
from examples.cell_crops import write_crops
from lab import ROOT, assert_same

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


def test_bccd_in_yolos_format_trains_to_the_scores_of_its_voc_files(lab):
    root = small_bccd(lab, 16, 6)
    write_yolo(root, lab.folder / "data/bccd_yolo")
    from_voc = example(lab, "bccd").run("--data-root", root, "--epochs", 1, work="voc")
    from_yolo = example(lab, "bccd_yolo").run("--epochs", 1)
    assert_same(from_yolo.weights, from_voc.weights)
    assert from_yolo.metrics == from_voc.metrics


def test_a_segmenter_learns_from_folders_of_masks(lab):
    root = small_bccd(lab, 60, 1)
    (root / "ImageSets/Main/train.txt").rename(root / "ImageSets/Main/trainval.txt")
    write_masks(root, lab.folder / "data/bccd_masks")
    assert example(lab, "masks").run().metrics["Dice/WBC"] > 0.7


def test_a_fold_of_the_cell_crops_trains(lab):
    write_crops(small_bccd(lab, 20, 1), "train", lab.folder / "data/cells")
    result = example(lab, "folds").run("--no-pretrained", "--fold", 4, "--size", 32)
    assert result.checkpoint()["meta"]["CLASSES"] == ["Platelets", "RBC", "WBC"]
    assert result.metrics.keys() == {"top1", "loss"}
