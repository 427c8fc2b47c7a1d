"""What a test and a function metric keep."""

import json

import pytest
import torch

from lab import VAL, assert_same, call, wait_until

EVALUATED = {"data__val": VAL, "eval": {"type": "accuracy"}}
TEST = ["--test", "work/latest.pth"]


def test_predictions_go_to_disk_as_they_come_and_end_in_order(lab):
    script = lab.script(**EVALUATED, model=call("toys.streams.Witness"))
    folder = script.run().folder / "test"
    job = script.start(*TEST, env={"TRIP": "scored 3 pause"})
    wait_until((lab.folder / "tripped").exists)
    assert (folder / ".predictions0.tmp").stat().st_size > 0
    lab.write("go", "")
    job.wait()
    alone = (folder / "predictions.json").read_text()
    assert [entry["index"] for entry in json.loads(alone)] == list(range(11))
    lab.write("work/test/.predictions3.tmp", "of a test that was killed")
    script.run(*TEST, ranks=4)
    assert (folder / "predictions.json").read_text() == alone
    assert not list(folder.glob(".predictions*"))


def test_the_metrics_are_written_whatever_becomes_of_the_predictions(lab):
    script = lab.script(**EVALUATED)
    trained = script.run()
    script.run(*TEST)
    (trained.folder / "test/metrics.json").unlink()
    (trained.folder / "test/.predictions1.tmp").symlink_to("/dev/full")
    failed = script.fail(*TEST, ranks=2)
    assert "but no predictions" in failed.output and "No space" in failed.output
    assert failed.test_metrics == trained.metrics
    assert not (trained.folder / "test/predictions.json").exists()


def test_a_key_leaves_the_predictions_out(lab):
    options = {"vars": {"keep": True}, "eval__save_predictions": "${keep}"}
    script = lab.script(**EVALUATED, **options)
    trained = script.run()
    script.run(*TEST)
    assert (trained.folder / "test/predictions.json").exists()
    assert script.run(*TEST, "--no-keep").test_metrics == trained.metrics
    assert not (trained.folder / "test/predictions.json").exists()


def piled(*batches):
    from parts.scoring.user_metrics import Pile

    pile = Pile()
    for batch in batches:
        pile.add(batch)
    return pile, pile.joined()


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.bool, torch.long]
)
def test_a_functions_batches_are_joined_without_a_copy(dtype):
    batches = [(torch.rand(3, 2, n) * 2).to(dtype).permute(2, 0, 1) for n in (4, 4, 1)]
    pile, joined = piled(*batches)
    assert_same(joined, torch.cat(batches))
    assert joined.data_ptr() == torch.frombuffer(pile.memory, dtype=dtype).data_ptr()


def test_batches_of_other_forms_are_joined_too():
    wide, narrow, counts = torch.rand(2, 3), torch.rand(1, 2), torch.ones(1, 3).long()
    assert_same(piled(wide, narrow, wide)[1], [*wide, *narrow, *wide])
    assert_same(piled(wide, counts)[1], torch.cat([wide, counts]))
    assert_same(piled({"a": wide}, {"a": wide})[1], {"a": torch.cat([wide, wide])})
    assert piled(["a"], ["b", "c"])[1] == ["a", "b", "c"]
