"""`--test`, and specs that only test."""

import numpy as np
import pytest
import torch
from PIL import Image
from scoring_cases import IDENTITY, predictions, refusal, score, store

from lab import VAL, call, ref


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_scores_data_test_and_touches_only_its_own_folder(lab):
    held_out = call("toys.data.Points", size=5, seed=2)
    script = lab.script(data__val=VAL, data__test=held_out, eval="accuracy")
    folder = script.run().folder
    before = files_of(folder)
    result = script.run("--test", folder / "epoch_1.pth")
    after = files_of(folder)
    assert {path: after[path] for path in before} == before
    new = {str(path.relative_to(folder)) for path in after.keys() - before.keys()}
    assert {"test/metrics.json", "test/predictions.json", "test/test.log"} <= new
    assert all(name.startswith("test/") for name in new)
    assert len(predictions(result)) == 5


def test_a_spec_without_training_takes_load_from_unless_told_otherwise(lab):
    trained = lab.script(data__val=VAL, eval=["accuracy", "loss"]).run()
    base = {"model": call("toys.models.Net"), "data": {"test": VAL}, "eval": "loss"}
    script = lab.script(base, load_from="work/latest.pth")
    assert "backward" not in script.text
    first, last = trained.column("loss", "val")
    assert script.run(work="a").test_metrics == pytest.approx({"loss": last})
    told = script.run("--test", "work/epoch_1.pth", work="b")
    assert told.test_metrics == pytest.approx({"loss": first})


def test_missing_or_partial_weights_are_refused(lab):
    script = lab.script({"model": call("toys.models.Net"), "data": {"test": VAL}})
    assert "There are no weights to test" in script.fail().output
    assert "gone.pth" in script.fail("--test", "gone.pth").output
    torch.save({"head.bias": torch.zeros(3)}, lab.folder / "part.pth")
    assert "part.pth lacks the weights" in script.fail("--test", "part.pth").output


@pytest.mark.both_forms
@pytest.mark.parametrize(
    "kinds", [None, ["accuracy", "loss", ref("toys.hooks.hit_rate")]]
)
def test_unlabelled_data_gets_predictions_and_no_score(lab, kinds):
    store(lab, torch.eye(3))
    result = score(lab.script(IDENTITY, eval=kinds), ranks=2)
    assert result.test_metrics == {}
    key = "scores" if kinds else "prediction"
    assert [entry[key] for entry in predictions(result)] == torch.eye(3).tolist()


def test_only_rank_0_reads_what_the_ranks_predicted(lab):
    store(lab, torch.eye(3))
    script = lab.script(IDENTITY, model=call("toys.scored.spy_on_spools"))
    result = score(script, ranks=2)
    assert "rank 0 opens .predictions1.tmp" in result.output
    assert "rank 1 opens .predictions0.tmp" not in result.output


@pytest.mark.both_forms
@pytest.mark.parametrize(
    ("options", "white"), [(None, 1), ({"type": "psnr", "data_range": 255}, 255)]
)
def test_unlabelled_images_are_written_as_images(lab, options, white):
    pixels = torch.arange(60).view(3, 4, 5)
    store(lab, [pixels * (white / 255)])
    result = score(lab.script(IDENTITY, eval=options))
    assert predictions(result) == [{"index": 0, "file": "images/000000.png"}]
    saved = np.array(Image.open(result.folder / "test/images/000000.png"))
    assert saved.tolist() == pixels.permute(1, 2, 0).tolist()


@pytest.mark.both_forms
def test_other_large_outputs_get_a_file_each(lab):
    store(lab, [torch.eye(4)])
    result = score(lab.script(IDENTITY))
    saved = np.load(result.folder / "test" / predictions(result)[0]["file"])
    assert saved.tolist() == torch.eye(4).tolist()


@pytest.mark.both_forms
def test_detections_of_a_spec_without_a_kind_become_coco_results(lab):
    found = {"boxes": torch.tensor([[1, 2, 4, 8]]), "scores": [0.5], "labels": [3]}
    store(lab, [(found, {"image_id": 17})])
    assert predictions(score(lab.script(IDENTITY, data__collate="list"))) == [
        {"image_id": 17, "category_id": 3, "bbox": [1, 2, 3, 6], "score": 0.5}
    ]


@pytest.mark.both_forms
def test_an_empty_dataset_is_refused(lab):
    store(lab, [])
    assert "the dataset is empty" in refusal(lab.script(IDENTITY, eval="accuracy"))


def test_a_second_test_leaves_no_image_of_the_first(lab):
    data = {"_target_": "toys.data.pictures", "masks": True}
    script = lab.script(
        model={"_target_": "toys.models.Painter"},
        data__train=data,
        data__val=data,
        eval={"type": "miou", "num_classes": 3},
    )
    script.run()
    stale = lab.write("work/test/images/000099.png", "")
    script.run("--test", "work/latest.pth")
    assert not stale.exists() and len(list(stale.parent.iterdir())) == 8
