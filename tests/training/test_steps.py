"""From a batch to an update, on one process and on several."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from lab import VAL, assert_same, call, ref
from options import ADAM, BODY, HEAD, SGD
from toys.data import Points
from toys.faults import read_trace
from toys.models import Net

TRACE = {"TRACE": "trace"}
DATA = call("toys.data.Points", size=24, double=True)
TURNS = {
    "head": SGD | {"loss": HEAD, "grad_clip": 0.5},
    "body": ADAM | {"loss": BODY, "grad_clip": 0.5},
}


def exact(name, **options):
    return call(f"toys.models.{name}", double=True, **options)


def several(entries):
    return {"optimizer": None, "optimizers": entries}


STEPS = {
    "supervised": {"model": exact("Net"), "grad_clip": 0.3},
    "accumulated": {"model": exact("Net"), "accumulate": 4},
    "select": {
        "model": exact("KeyedNet"),
        "select": {"inputs": ["points"], "targets": "y", "output": "logits"},
        "data__train": DATA | {"keys": ["points", "y"]},
    },
    "loss_dict": {"model": exact("LossNet"), "forward": "loss_dict"},
    "loss_dict_by_name": {
        "model": exact("LossNet"),
        "forward": "loss_dict",
        "data__train": DATA | {"keys": ["points", "labels"]},
    },
    "train_step": {"model": exact("StepNet"), "forward": "train_step", "accumulate": 2},
    "function": {"model": exact("Net"), "forward": ref("toys.models.process")},
    "shared_loss": {"model": exact("Net"), **several({"head": SGD, "body": ADAM})},
    "turns": {"model": exact("Net"), **several(TURNS)},
    "accumulated_turns": {
        "model": exact("Net"),
        "accumulate": 4,
        **several(TURNS | {"head": TURNS["head"] | {"every": "3 iters"}}),
    },
    "steps_itself": {
        "model": exact("Pair"),
        "forward": "train_step",
        **several({"head": SGD, "body": ADAM}),
    },
    "lbfgs": {
        "model": exact("Net"),
        "optimizer": {"type": "LBFGS", "max_iter": 2, "line_search_fn": "strong_wolfe"},
    },
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", STEPS)
def test_two_ranks_of_four_equal_one_rank_of_eight(lab, name):
    changes = {"data__train": DATA} | STEPS[name]
    changes["model"] = changes["model"] | {
        "own_seed": True
    }  # Rank 0's weights must win.
    one = lab.script(**changes, data__batch_size=8).run(work="one")
    two = lab.script(**changes).run(ranks=2, work="two")
    assert_same(one.weights, two.weights, 1e-9)
    assert not torch.equal(
        one.weights["head.weight"],
        one.checkpoint("epoch_1.pth")["state_dict"]["head.weight"],
    )


@pytest.mark.both_forms
def test_the_script_trains_as_a_loop_written_by_hand(lab):
    changes = {
        "model": exact("Net"),
        "data__train": DATA,
        "data__shuffle": False,
        "seed": 5,
    }
    result = lab.script(**changes).run()
    torch.manual_seed(5)
    model = Net(double=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for points, labels in (
        list(torch.utils.data.DataLoader(Points(24, double=True), 4)) * 2
    ):
        optimizer.zero_grad()
        cross_entropy(model(points), labels).backward()
        optimizer.step()
    assert_same(dict(model.state_dict()), dict(result.weights), 1e-9)


@pytest.mark.both_forms
def test_turns_equal_a_model_that_steps_by_itself(lab):
    own, scripted = (
        lab.script(data__train=DATA, **STEPS[name]).run(work=name)
        for name in ("steps_itself", "turns")
    )
    assert_same(own.weights, scripted.weights, 1e-9)
    assert scripted.column("loss_head") == pytest.approx(own.column("loss_head"))
    assert set(scripted.checkpoint()["optimizer"]) == {"head", "body"}


def test_each_optimizer_has_its_own_schedule_and_interval(lab):
    head = SGD | {
        "loss": HEAD,
        "every": "3 iters",
        "lr_schedule": {"policy": "exp", "gamma": 0.5},
    }
    changes = several({"head": head, "body": ADAM | {"loss": BODY}})
    result = lab.script(
        **changes, lr_schedule={"policy": "step", "step": 1}, log="1 iter", fp16=True
    ).run()
    assert [record["step"] for record in result.records() if "loss_head" in record] == [
        3,
        6,
        9,
        12,
    ]
    assert result.records()[-1]["lr"] == pytest.approx({"head": 0.025, "body": 0.001})


@pytest.mark.both_forms
def test_loss_terms_are_summed_and_other_scalars_logged(lab):
    record = (
        lab.script(model=call("toys.models.LossNet"), forward="loss_dict")
        .run()
        .records()[0]
    )
    assert record["loss"] == pytest.approx(record["loss_class"] + record["loss_size"])
    assert 0 <= record["acc"] <= 1 and "scores" not in record


def test_a_models_own_total_is_not_counted_twice():
    from parts.training.losses import sum_losses

    one, two = torch.tensor(1.0), torch.tensor(2.0)
    assert sum_losses({"loss_a": one, "loss_b": two, "loss": one + two})["loss"] == 3
    assert sum_losses({"loss_a": [one, two], "Loss_aux": two, "acc": 0.5}) == {
        "loss_a": 3,
        "loss": 3,
        "Loss_aux": 2,
        "acc": 0.5,
    }
    with pytest.raises(ValueError, match=r"\['acc'\]"):
        sum_losses({"acc": one})


@pytest.mark.both_forms
def test_a_target_that_makes_a_function_is_called_once(lab):
    lab.script(forward=call("toys.models.make_process", scale=2)).run(env=TRACE)
    assert len(read_trace(lab.folder / "trace", "make_process")) == 1


@pytest.mark.both_forms
def test_a_batch_processor_is_told_the_mode(lab):
    script = lab.script(
        forward=ref("toys.models.process"),
        data__val=VAL,
        workflow=[["train", 1], ["val", 1]],
        epochs=1,
    )
    assert script.run(env=TRACE).column("extra", None) == [2, 2]
    assert read_trace(lab.folder / "trace", "process") == [[True]] * 6 + [[False]] * 3


@pytest.mark.both_forms
def test_a_torchvision_segmenter_needs_no_wrapper(lab):
    model = call(
        "torchvision.models.segmentation.lraspp_mobilenet_v3_large",
        num_classes=3,
        weights_backbone=None,
    )
    script = lab.script(
        model=model,
        select={"output": "out"},
        data__train=call("toys.data.pictures", masks=True),
        epochs=3,
    )
    losses = script.run().column("loss")
    assert losses[-1] < losses[0]


@pytest.mark.slow
def test_a_hugging_face_classifier_needs_no_wrapper(lab):
    config = call(
        "transformers.ResNetConfig",
        depths=[1],
        hidden_sizes=[8],
        embedding_size=8,
        num_labels=3,
    )
    common = {
        "model": call("transformers.ResNetForImageClassification", config=config),
        "epochs": 3,
        "data__train": call("toys.data.pictures", masks=False),
    }
    selected = lab.script(
        **common,
        select={"inputs": "pixel_values", "targets": "labels", "output": "logits"},
    ).run()
    own_loss = lab.script(**common, forward="loss_dict").run(work="own")
    assert selected.column("loss") == pytest.approx(own_loss.column("loss"))
    assert selected.column("loss")[-1] < selected.column("loss")[0]


@pytest.mark.both_forms
@pytest.mark.parametrize(
    ("key", "dtype"), [("fp16", "torch.float16"), ("bf16", "torch.bfloat16")]
)
def test_mixed_precision_is_active_on_the_cpu(lab, key, dtype):
    lab.script(**{key: True}).run(env=TRACE)
    assert {line[2] for line in read_trace(lab.folder / "trace", "step")} == {dtype}


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    "scale", [512, 512.0, "dynamic", {"init_scale": 512, "growth_interval": 100}]
)
def test_scaling_leaves_clipping_and_accumulation_as_they_were(lab, scale, accumulate):
    common = {
        "grad_clip": 0.2,
        "accumulate": accumulate,
        "model": exact("Net"),
        "data__train": DATA,
    }
    plain = lab.script(**common).run(work="plain")
    scaled = lab.script(
        **common, fp16={"loss_scale": scale}
    ).run()  # Autocast leaves float64 alone.
    assert_same(plain.weights, scaled.weights, 1e-9)
    assert scaled.column("grad_norm") == pytest.approx(plain.column("grad_norm"))
    assert scaled.checkpoint()["scaler"]["scale"] == (
        65536 if scale == "dynamic" else 512
    )


def test_overflows_are_skipped_and_counted(lab):
    dynamic = lab.script(fp16={"loss_scale": {"init_scale": 2**22}}, grad_clip=1).run(
        ranks=2
    )
    skipped = dynamic.column("skipped")[-1]
    assert 0 < skipped < 6 and dynamic.checkpoint()["scaler"]["scale"] == 2 ** (
        22 - skipped
    )
    assert all(weight.isfinite().all() for weight in dynamic.weights.values())
    fixed = lab.script(fp16={"loss_scale": 2**30}).run(work="fixed")
    assert (
        fixed.column("skipped") == [6, 12]
        and fixed.checkpoint()["scaler"]["scale"] == 2**30
    )
    assert_same(fixed.weights, fixed.checkpoint("epoch_1.pth")["state_dict"])


def test_gradients_are_not_synchronised_inside_a_window(lab):
    result = lab.script(accumulate=4, checkpoint="3 iters").run(ranks=2)
    first, second = result.checkpoint("iter_3.pth")["gradients"]
    assert not torch.equal(first["head.weight"], second["head.weight"])
    assert result.checkpoint()["gradients"] == [{}, {}]
