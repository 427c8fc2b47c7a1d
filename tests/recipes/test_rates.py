"""Rates equal those of torch's and timm's own parts, update by update."""

import pytest
import torch
from torch.optim import lr_scheduler

from lab import VAL, assert_same_run, call, ref
from toys.faults import read_trace
from toys.models import Net
from toys.recipes import scaled_groups, settings_by_name

SGD = {"type": "SGD", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
NET = call("toys.models.Net")
VIT = {"img_size": 16, "patch_size": 8, "depth": 3, "embed_dim": 8, "num_heads": 2}
VIT |= {"model_name": "vit_tiny_patch16_224", "num_classes": 3}
SHAPES = call("examples.shapes.Shapes", count=24)
STEPS = 6  # in an epoch


def updates(lab, model=NET, ranks=1, **changes):
    """The settings at each update of a run that is stopped twice on its way."""
    watched = call("toys.recipes.watched", model=model)
    script = lab.script(**{"epochs": 4, "optimizer": SGD} | changes, model=watched)
    whole = script.run(ranks=ranks, work="whole", env={"TRACE": "trace"})
    if model == NET:
        for _ in range(2):
            script.run(ranks=ranks, env={"TRIP": "step 4 SIGTERM"})
        assert_same_run(whole, script.run(ranks=ranks))
    return [settings for (settings,) in read_trace(lab.folder / "trace", "update")]


def assert_settings(found, expected):
    assert len(found) == len(expected) > 0
    for own, true in zip(found, expected, strict=True):
        assert own == {k: pytest.approx(v, rel=1e-9, abs=0) for k, v in true.items()}


def plain_sgd(model, groups=None):
    return torch.optim.SGD(groups or model.parameters(), 0.1, 0.9, weight_decay=0.01)


def torchs(name, **options):
    return call(f"torch.optim.lr_scheduler.{name}", **options)


@pytest.mark.parametrize(
    ("name", "options", "every", "accumulate"),
    [
        ("CosineAnnealingLR", {"T_max": 24}, "1 iter", 1),
        ("OneCycleLR", {"max_lr": 0.2, "total_steps": 8}, "1 iter", 3),
        ("MultiStepLR", {"milestones": [1, 3]}, "1 epoch", 4),
        ("CosineAnnealingWarmRestarts", {"T_0": 5, "T_mult": 2}, "1 iter", 1),
    ],
)
def test_torchs_schedulers(lab, name, options, every, accumulate):
    schedule = {"scheduler": torchs(name, **options), "every": every}
    found = updates(lab, lr_schedule=schedule, accumulate=accumulate)
    optimizer = plain_sgd(model := Net())
    scheduler, expected = getattr(lr_scheduler, name)(optimizer, **options), []
    for iteration in range(1, 4 * STEPS + 1):
        if is_update := iteration % accumulate == 0:
            expected.append(settings_by_name(model, optimizer))
            optimizer.step()
        if is_update if every == "1 iter" else iteration % STEPS == 0:
            scheduler.step()
    assert_settings(found, expected)


def test_a_sequence_of_schedulers_on_two_ranks_applies_lr_scale_once(lab):
    parts = [torchs("LinearLR", total_iters=3), torchs("ExponentialLR", gamma=0.9)]
    joined = torchs("SequentialLR", schedulers=parts, milestones=[3])
    found = updates(
        lab,
        ranks=2,
        optimizer=SGD | {"paramwise": ref("toys.recipes.scaled_groups")},
        lr_schedule={"scheduler": joined, "every": "1 iter"},
    )
    optimizer = plain_sgd(model := Net(), scaled_groups(model))
    optimizer.param_groups[0]["lr"] *= 0.25
    parts = [
        lr_scheduler.LinearLR(optimizer, total_iters=3),
        lr_scheduler.ExponentialLR(optimizer, 0.9),
    ]
    scheduler, expected = lr_scheduler.SequentialLR(optimizer, parts, [3]), []
    for _ in range(2 * STEPS):
        expected.append(settings_by_name(model, optimizer))
        optimizer.step()
        scheduler.step()
    assert_settings(found, expected)


@pytest.mark.both_forms
@pytest.mark.slow
@pytest.mark.parametrize("every", ["1 iter", "1 epoch"])
def test_timms_factory_and_scheduler(lab, every):
    import timm
    from timm.optim import create_optimizer_v2
    from timm.scheduler import CosineLRScheduler

    by_epoch = every == "1 epoch"
    factory = {"opt": "adamw", "lr": 0.01, "weight_decay": 0.05, "layer_decay": 0.7}
    cosine = {"t_initial": 4 if by_epoch else 24, "warmup_t": 2, "lr_min": 1e-5}
    cosine |= {"t_in_epochs": by_epoch, "warmup_lr_init": 1e-4}
    scheduler = call("timm.scheduler.CosineLRScheduler", **cosine)
    found = updates(
        lab,
        call("timm.create_model", **VIT),
        data__train=SHAPES,
        optimizer=call("timm.optim.create_optimizer_v2", **factory),
        lr_schedule={"scheduler": scheduler, "every": every},
    )
    optimizer = create_optimizer_v2(model := timm.create_model(**VIT), **factory)
    scheduler, expected = CosineLRScheduler(optimizer, **cosine), []
    for done in range(1, 4 * STEPS + 1):
        expected.append(settings_by_name(model, optimizer))
        scheduler.step_update(done)
        if done % STEPS == 0:
            scheduler.step(done // STEPS)
    assert_settings(found, expected)
    assert found[5]["norm.weight"][1] == 0 < found[5]["head.weight"][1]
    assert len({rate for rate, _ in found[5].values()}) == 5


@pytest.mark.both_forms
@pytest.mark.slow
@pytest.mark.parametrize("options", [VIT, {"model_name": "resnet10t"}])
def test_layer_decay_splits_a_timm_model_as_timm_does(lab, options):
    import timm
    from timm.optim import param_groups_layer_decay

    found = updates(
        lab,
        call("timm.create_model", **options),
        data__train=SHAPES,
        epochs=1,
        optimizer=SGD | {"paramwise": {"layer_decay": 0.5}},
    )
    model = timm.create_model(**options)
    groups = [
        {"params": g["params"], "lr": 0.1 * g["lr_scale"], "weight_decay": 0.01}
        for g in param_groups_layer_decay(model, layer_decay=0.5)
    ]
    assert_settings(found, [settings_by_name(model, plain_sgd(model, groups))] * STEPS)


def test_named_layers_go_with_the_other_rules_and_a_schedule(lab):
    decay = {"rate": 0.5, "layers": ["body.0", ["body.2.w*", "body.2.bias"]]}
    found = updates(
        lab,
        call("toys.models.Net", noisy=True),
        optimizer=SGD | {"paramwise": {"layer_decay": decay, "norm_decay_mult": 0}},
        lr_schedule={"policy": "step", "step": [2]},
    )
    layers = {"body.0": (0.25, 0.01), "body.2": (0.5, 0), "head": (1, 0.01)}
    expected = [
        {
            f"{layer}.{kind}": [rate * scale, decay]
            for layer, (scale, decay) in layers.items()
            for kind in ("weight", "bias")
        }
        for rate in [0.1] * 2 * STEPS + [0.01] * 2 * STEPS
    ]
    assert_settings(found, expected)
    log = (lab.folder / "whole/train.log").read_text()
    assert [line[20:] for line in log.splitlines() if "Training" in line][1:] == [
        "Training 83 of 83 parameters.",
        "Training a group of 27 at lr 0.1, weight decay 0.01.",
        "Training a group of 16 at lr 0.05, weight decay 0.",
        "Training a group of 40 at lr 0.025, weight decay 0.01.",
    ]


@pytest.mark.parametrize("groups", ["scaled_groups", "groups_scaled_already"])
@pytest.mark.parametrize("schedule", [None, {"policy": "exp", "gamma": 0.5}])
def test_lr_scale_counts_once(lab, groups, schedule):
    optimizer = SGD | {"paramwise": ref(f"toys.recipes.{groups}")}
    found = updates(lab, optimizer=optimizer, lr_schedule=schedule)
    for number, settings in enumerate(found):
        rate = 0.1 * 0.5 ** (number // STEPS if schedule else 0)
        assert settings["head.bias"][0] == pytest.approx(rate, rel=1e-9)
        assert settings["body.0.bias"][0] == pytest.approx(rate / 4, rel=1e-9)


def test_a_factory_that_asks_for_the_model_gets_it(lab):
    first, *_ = updates(lab, optimizer=call("toys.recipes.head_optimizer", lr=0.1))
    assert (first["head.bias"][0], first["body.0.bias"][0]) == (0.2, 0.1)


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({"mode": "max", "patience": 0, "factor": 0.5}, 2),
        ({"mode": "min", "patience": 1, "cooldown": 1, "min_lr": 0.002}, 1),
    ],
)
def test_plateau_is_torchs_and_acts_on_the_next_update(lab, options, ranks):
    found = updates(
        lab,
        ranks=ranks,
        epochs=None,
        iters=24,
        data__val=VAL,
        eval={"type": ref("toys.recipes.by_step"), "every": "2 iters"},
        lr_schedule={"policy": "plateau", "metric": "wobble"} | options,
    )
    optimizer = plain_sgd(model := Net())
    scheduler, expected = lr_scheduler.ReduceLROnPlateau(optimizer, **options), []
    log = (lab.folder / "whole/train.log.json").read_text()
    for part in log.split('"wobble": ')[1:]:
        expected += [settings_by_name(model, optimizer)] * 2
        scheduler.step(float(part.split("}")[0]))
    assert_settings(found, expected)
    assert len({settings["head.bias"][0] for settings in found}) > 2


def test_plateau_tells_its_mode_from_the_name(lab):
    for metric, mode in (("loss", "min"), ("top1", "max")):
        text = lab.text(
            data__val=VAL,
            eval={"type": ["accuracy", "loss"]},
            lr_schedule={"policy": "plateau", "metric": metric},
        )
        assert f'LR_MODE = "{mode}"' in text


PLATEAU = {"policy": "plateau"}
SCORED = {"data__val": VAL, "eval": "accuracy"}
OWN_METRIC = {"data__val": VAL, "eval": {"type": ref("toys.recipes.by_step")}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lr_schedule": PLATEAU}, "`plateau` needs an `eval.type` and `data.val`"),
        (SCORED | {"lr_schedule": PLATEAU | {"metric": "top5"}}, "no metric `top5`"),
        (
            OWN_METRIC | {"lr_schedule": PLATEAU | {"metric": "wobble"}},
            "add `mode: max` or `mode: min`",
        ),
        ({"lr_schedule": torchs("StepLR", step_size=1)}, "goes under `scheduler`"),
        ({"lr_schedule": torchs("ReduceLROnPlateau")}, "write `policy: plateau`"),
        ({"lr_schedule": {"scheduler": torchs("StepLR")}}, "needs `every`"),
        (
            {"lr_schedule": {"scheduler": torchs("StepLR"), "every": "2 epochs"}},
            "must be `1 iter` or `1 epoch`",
        ),
    ],
)
def test_mistakes_that_the_spec_tells(lab, changes, message):
    assert message in lab.error(**changes)


def with_layers(**options):
    return {"optimizer": SGD | {"paramwise": {"layer_decay": {"rate": 0.5} | options}}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (with_layers(layers=["stem"]), "'stem' fits no parameter. Modules: body, head"),
        (with_layers(layers=["body", "body.0"]), "earlier layers hold all of"),
        (with_layers(), "timm cannot split Net into layers"),
        (
            OWN_METRIC | {"lr_schedule": PLATEAU | {"metric": "val_loss"}},
            "watches ['val_loss'], but evaluation gives ['wobble']",
        ),
    ],
)
def test_mistakes_that_only_the_run_can_tell(lab, changes, message):
    assert message in lab.script(**changes).fail().output
