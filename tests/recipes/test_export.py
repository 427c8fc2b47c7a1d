"""`--export`: each file gives the checkpoint's outputs when its own library reads it."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from lab import VAL, assert_same, call
from runtime.features.export.example import largest_gap
from toys.models import Net

NOISY = {"model": call("toys.models.Net", noisy=True)}
SCORED = {"data__val": VAL, "eval": "accuracy"}


def exported(lab, ranks=1, **changes):
    script = lab.script(**changes)
    result = script.run(ranks=ranks)
    script.run("--export", "work/latest.pth", ranks=ranks)
    return result, result.folder / "export"


def restored(result):
    model = Net(noisy=True).eval().requires_grad_(False)
    model.load_state_dict(result.weights)
    return model


@pytest.mark.parametrize("dist", ["ddp", "fsdp"])
def test_safetensors_holds_the_averaged_weights(lab, dist):
    changes = NOISY | {"dist": dist, "hooks": ["ema"], "export": "safetensors"}
    result, folder = exported(lab, ranks=2, **changes)
    assert_same(load_file(folder / "model.safetensors"), dict(result.weights))
    assert result.status == "finished"
    assert json.loads((folder / "exported.json").read_text())["differences"] == {
        "safetensors": 0
    }


def test_torchs_graph_takes_any_batch_size(lab):
    result, folder = exported(lab, **NOISY, **SCORED, export=["torch"])
    graph = torch.export.load(folder / "model.pt2").module()
    for size in (1, 2, 37):
        points = torch.randn(size, 4)
        assert_same(graph(points).detach(), restored(result)(points), 1e-5)


@pytest.mark.slow
def test_onnxruntime_gives_the_models_outputs_at_any_batch_size(lab):
    from onnxruntime import InferenceSession

    result, folder = exported(lab, ranks=2, **NOISY, **SCORED, export=["onnx"])
    session = InferenceSession(folder / "model.onnx")
    assert session.get_inputs()[0].shape == ["batch", 4]
    for size in (1, 2, 37):
        points = torch.randn(size, 4)
        (scores,) = session.run(["output"], {"input": points.numpy()})
        torch.testing.assert_close(torch.tensor(scores), restored(result)(points))


def test_a_checkpoint_without_its_frozen_weights_exports_whole(lab):
    torch.save(Net().state_dict(), lab.folder / "base.pth")
    result, folder = exported(
        lab,
        load_from="base.pth",
        freeze=["body"],
        checkpoint={"trainable_only": True},
        export="safetensors",
    )
    expected = dict(torch.load(lab.folder / "base.pth")) | result.weights
    assert_same(load_file(folder / "model.safetensors"), expected)


@pytest.mark.parametrize(
    ("model", "formats", "message"),
    [
        ("recipes.Branching", ["safetensors", "torch"], "Cannot export `torch`"),
        ("recipes.Restless", ["torch"], "`output` is off by"),
        ("models.Net", ["pretrained"], "Net has no `save_pretrained`"),
    ],
)
def test_what_cannot_be_exported_is_named_and_replaces_nothing(
    lab, model, formats, message
):
    script = lab.script(model=call(f"toys.{model}"), export=formats)
    script.run()
    earlier = lab.write("work/export/model.safetensors", "an earlier export")
    result = script.fail("--export", "work/latest.pth")
    assert message in result.output
    assert earlier.read_text() == "an earlier export"
    assert not list(earlier.parent.glob("*.pt2"))
    assert result.status == "finished"


def test_a_model_that_takes_its_targets_needs_predict(lab):
    script = lab.script(
        model=call("toys.models.LossNet"), forward="loss_dict", export="torch"
    )
    script.run()
    output = script.fail("--export", "work/latest.pth").output
    assert "`select` or `eval.predict` says how to call it" in output


def test_a_script_without_the_key_has_no_such_flag(lab):
    assert not re.search(r"--export|def export|onnx", lab.text(**SCORED))


def test_no_file_of_an_earlier_export_stays(lab):
    lab.write("work/export/model.onnx", "of other weights")
    _, folder = exported(lab, export="safetensors")
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]


@pytest.mark.slow
def test_graphs_hold_no_sample_and_no_path_whatever_their_outputs_are_called(lab):
    model = call("toys.pitfalls.Exported", kind="in place")
    _, folder = exported(lab, model=model, export=["safetensors", "torch", "onnx"])
    (example,), _ = torch.export.load(folder / "model.pt2").example_inputs
    assert example.shape == (3, 4) and not example.any()
    for name in ("model.pt2", "model.onnx"):
        assert b"pitfalls.py" not in (folder / name).read_bytes()


@pytest.mark.slow
def test_a_graph_that_holds_for_small_batches_only_is_refused(lab):
    script = lab.script(
        model=call("toys.pitfalls.Exported", kind="chunked"), export="onnx"
    )
    script.run()
    assert "batches of up to 8" in script.fail("--export", "work/latest.pth").output


def test_a_masked_score_does_not_blind_the_check():
    found, true = torch.tensor([[500, -300, -1e9], [1, 2, -1e9]])
    with pytest.raises(ValueError, match="is off by"):
        largest_gap({"output": found}, {"output": true})
