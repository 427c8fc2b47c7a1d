"""A score is over the samples that count, and the best is the best on today's data."""

import json

import pytest
import torch
from scoring_cases import IDENTITY, predictions, refusal, score, store

from lab import VAL, call, ref

KINDS = ["accuracy", "loss", ref("toys.hooks.hit_rate")]
READABLE = {"data__collate": ref("toys.awkward.readable")}


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("hole", "every", "kinds", "changes"),
    [
        ("ignored", 3, "accuracy", {}),
        ("ignored", 4, KINDS, {}),
        ("ignored", 3, {"type": "accuracy", "topk": [1, 2]}, {}),
        ("unreadable", 3, KINDS, READABLE),
        ("unreadable", 4, ["accuracy", "loss"], READABLE | {"data__workers": 1}),
    ],
)
def test_holes_count_as_if_they_were_not_there(lab, hole, every, kinds, changes):
    def script(val):
        return lab.script(data__val=val, eval=kinds, **changes)

    whole = script(call("toys.awkward.without_holes", every=every)).run(ranks=2)
    holed = script(call("toys.awkward.with_holes", hole=hole, every=every))
    tested = holed.run("--test", "work/latest.pth", ranks=2)
    assert tested.test_metrics == pytest.approx(whole.metrics)
    kept = [i for i in range(14) if hole == "ignored" or i // every % 2 == 0]
    assert [record["index"] for record in predictions(tested)] == kept


def test_mixed_labels_are_named_and_val_collate_ends_them(lab):
    common = {
        "data__val": VAL,
        "eval": "loss",
        "data__collate": ref("toys.awkward.mixing"),
    }
    mixed = lab.script(**common).run(work="mixed")
    assert mixed.output.count("Set `data.val_collate`") == 1
    plain = lab.script(**common, data__val_collate="stack").run()
    assert "WARNING" not in plain.output
    unmixed = lab.script(data__val=VAL, eval="loss").run("--test", "work/latest.pth")
    assert unmixed.test_metrics == plain.metrics != mixed.metrics


@pytest.mark.both_forms
def test_a_detector_that_gives_label_0_is_refused(lab):
    found = {"boxes": torch.tensor([[1, 2, 4, 8]]), "scores": [0.5], "labels": [0]}
    store(lab, [(found, {"image_id": 17})])
    assert "label 0" in refusal(lab.script(IDENTITY, data__collate="list"))
    model = call("toys.awkward.HoldsRetinaNet")
    assert score(lab.script(IDENTITY, data__collate="list", model=model)).codes == [0]


@pytest.mark.parametrize("elsewhere", [True, False])
def test_an_old_best_score_does_not_outlive_its_file_or_its_data(lab, elsewhere):
    def script(val, scores):
        metric = {
            "type": call("toys.hooks.Scripted", scores=scores),
            "save_best": "score",
        }
        return lab.script(data__val=val, eval=metric)

    first = script(VAL, [0.9]).run(work="old", env={"TRIP": "step 8 SIGTERM"})
    assert "score so far: 0.9 (greater is better)" in first.output
    second = script(VAL if elsewhere else VAL | {"size": 7}, [0.2])
    result = second.run(
        "--resume-from", "old/latest.pth", work="new" if elsewhere else "old"
    )
    assert result.checkpoint("best.pth")["best"]["score"] == 0.2


def test_a_test_says_what_it_scored(lab):
    script = lab.script(data__val=VAL, eval="accuracy")
    script.run()
    for name in ("epoch_1.pth", "epoch_2.pth"):
        folder = script.run("--test", f"work/{name}").folder
        tested = json.loads((folder / "test/tested.json").read_text())
        assert tested["checkpoint"] == str(folder / name)
        assert (tested["data"], tested["samples"]) == ("data.val", 11)
