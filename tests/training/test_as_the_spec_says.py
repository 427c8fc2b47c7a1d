"""A run does what its spec says, or says that it does not."""

import pytest
import torch

import specgen
from lab import ROOT, assert_same, assert_same_run, call, ref
from specgen.cli import main
from toys.faults import read_trace

LAYERS = {
    "fc1": call("torch.nn.Linear", _args_=[4, 8]),
    "relu": call("torch.nn.ReLU"),
    "fc2": call("torch.nn.Linear", _args_=[8, 3]),
}


def warnings_in(result):
    return [line[29:] for line in result.output.splitlines() if "WARNING" in line]


@pytest.mark.parametrize(
    "ordered",
    [
        call("collections.OrderedDict", **LAYERS),
        call("collections.OrderedDict", _args_=[LAYERS]),
        call("collections.OrderedDict", **{"z 0": call("torch.nn.Identity")} | LAYERS),
    ],
)
def test_an_ordered_dict_keeps_its_order(lab, ordered):
    named = lab.script(model=call("torch.nn.Sequential", _args_=[ordered])).run()
    assert specgen.warnings_for(lab.folder / "exp.yaml") == []
    listed = lab.script(model=call("torch.nn.Sequential", _args_=list(LAYERS.values())))
    assert named.column("loss") == listed.run(work="listed").column("loss")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": call("torch.nn.ModuleDict", modules=LAYERS)}, "OrderedDict"),
        (
            {"lr_schedule": {"policy": "step", "step": [1, 2]}},
            "`lr_schedule.step` has 2",
        ),
        (
            {"epochs": None, "iters": 9}
            | {"lr_schedule": {"policy": "fixed", "warmup": "exp", "warmup_iters": 50}},
            "ends after 9 iters",
        ),
    ],
)
def test_rendering_warns(lab, capsys, changes, words):
    assert (
        main(["render", str(lab.spec(**changes)), "-o", str(lab.folder / "out")]) == 0
    )
    said = capsys.readouterr().err
    assert said.count("warning:") == 1 and words in said and "exp.yaml:" in said


def test_no_example_or_variant_gets_a_warning():
    assert specgen.warnings_for(ROOT / "spec") == []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"optimizer__paramwise": {"custom_keys": {"haed": {"lr_mult": 2}}}}, "'haed'"),
        (
            {"load_from": {"path": "start.pth", "skip": ["haed"]}},
            "`load_from.skip` has",
        ),
        (
            {"model": call("toys.awkward.Terms", nested=False), "forward": "loss_dict"},
            "`KL_Loss` is not in the total",
        ),
        (
            {"lr_schedule": {"policy": "fixed", "warmup": "exp", "warmup_iters": 50}},
            "`lr_schedule.warmup_iters` has 50, and the run ends at 12",
        ),
        (
            {"epochs": None, "iters": 3, "data__shuffle": True}
            | {"data__train": call("toys.data.Stream"), "data__split": "script"},
            "`data.shuffle` has no effect",
        ),
    ],
)
def test_what_has_no_effect_is_named_once(lab, changes, words):
    torch.save({"head.bias": torch.zeros(3)}, lab.folder / "start.pth")
    (warning,) = warnings_in(lab.script(**changes).run())
    assert words in warning


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"optimizer": None, "optimizers": {"head": "SGD"}}, "trains ['body']"),
        ({"loss": call("toys.awkward.LearningLoss")}, "parameters of `loss`"),
    ],
)
def test_parameters_that_nothing_trains_are_named(lab, changes, words):
    (warning,) = warnings_in(lab.script(**changes).run())
    assert words in warning


def test_nested_terms_are_logged(lab):
    model = call("toys.awkward.Terms", nested=True)
    record = lab.script(model=model, forward="loss_dict").run().records()[0]
    assert record["loss_half"] == pytest.approx(record["loss"] / 2)


def test_flags_are_held_to_the_bounds_of_their_places(lab):
    defaults = {"clip": 1.0, "n": 2, "gamma": 0.1, "steps": [1], "betas": [0.9, 0.99]}
    script = lab.script(
        vars=defaults | {"level": "INFO"},
        grad_clip="${clip}",
        log={"every": "${n} iters", "level": "${level}"},
        optimizer={"type": "Adam", "betas": "${betas}"},
        lr_schedule={"policy": "step", "step": "${steps}", "gamma": "${gamma}"},
    )
    for flags, words in {
        "--clip=-1": "--clip must be above 0",
        "--clip nan": "--clip must be above 0",
        "--n 0": "--n must be above 0",
        "--gamma=-1": "--gamma must be at least 0",
        "--steps 1 -2": "--steps must be at least",
        "--betas 0.5": "at least 2 values",
        "--level LOUD": "--level must be one of DEBUG",
        "--seed=-1": "--seed must be from 0",
    }.items():
        refused = script.fail(*flags.split())
        assert words in refused.output and not refused.folder.exists()
    assert script.run("--gamma", 0).status == "finished"


def test_a_var_may_be_a_whole_list_of_patterns(lab):
    listed = lab.script(freeze=["body"]).run(work="listed")
    for value in (["body"], "body"):
        script = lab.script(vars={"names": value}, freeze="${names}")
        assert_same(script.run(work=str(value)).weights, listed.weights)


def test_text_that_vars_would_blow_up_is_refused(lab):
    error = lab.error(vars={"a": "x" * 50_000}, work_dir="${a}" * 50_000)
    assert "over 100,000 characters" in error


EMA = {"type": "ema", "momentum": 0.5, "warm_up": 0}
SHARED_LOSS = {"optimizer": None, "optimizers": {"head": "SGD", "body": "SGD"}}


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (2, {"optimizer__paramwise": {"bias_lr_mult": 2}}),
        (3, {"accumulate": 2, "model__noisy": True}),
        (2, SHARED_LOSS | {"model": call("toys.models.Pair"), "forward": "train_step"}),
    ],
)
def test_an_unfrozen_layer_trains_alike_on_all_ranks_and_resumes(lab, ranks, changes):
    hooks = [call("toys.awkward.Thawing", at=2), EMA]
    if "forward" in changes:  # Its body's own loss needs the head to differentiate.
        hooks[0]["at"] = 0
    script = lab.script(freeze="body.0", hooks=hooks, epochs=3, log="1 iter", **changes)
    whole = script.run(ranks=ranks, work="whole", env={"TRACE": "trace"})
    first, *others = (weight for _, weight in read_trace(lab.folder / "trace", "body"))
    assert others == [first] * (ranks - 1)
    still = lab.script(optimizer__lr=0, epochs=1).run(work="still").weights
    averaged = whole.weights["body.0.weight"]
    assert (
        len(
            {
                str(w)
                for w in (first, averaged.tolist(), still["body.0.weight"].tolist())
            }
        )
        == 3
    )
    script.run(ranks=ranks, env={"TRIP": "step 3 SIGTERM"})
    assert_same_run(whole, script.run(ranks=ranks))


def test_the_average_of_16_bit_parameters_is_kept_in_32(lab):
    slow = {"type": "ema", "momentum": 0.001, "warm_up": 0}
    script = lab.script(
        model=call("toys.awkward.Rounded"),
        hooks=[slow],
        checkpoint="1 iter",
        half_parameters=True,
    )
    result = script.run(work="whole")
    states = [result.checkpoint(f"iter_{n}.pth") for n in range(1, 13)]
    expected = states[0]["state_dict"]["head.weight"]
    for state in states[1:]:
        expected = expected.lerp(state["ema"]["raw"]["head.weight"].float(), 0.001)
    assert_same(result.weights["head.weight"], expected, 1e-6)
    script.run(env={"TRIP": "step 5 SIGTERM"})
    assert_same_run(result, script.run())


def test_groups_fill_whole_batches_of_several_devices(lab):
    grouped = {"data__group_by": ref("toys.data.thirds"), "data__batch_size": 2}
    lab.script(dist="dp", gpus=3, epochs=1, **grouped).run(env={"TRACE": "trace"})
    assert [line[1] for line in read_trace(lab.folder / "trace", "step")] == [6] * 5
