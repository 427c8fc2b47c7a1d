"""`dist: fsdp` trains what DDP trains, in half of the memory."""

import pytest
import torch

from lab import BASE, VAL, assert_same, assert_same_run, call, changed, ref
from toys.faults import read_trace

PLAIN = changed(
    BASE,
    {
        "model": call("toys.sharded.Stack"),
        "data__val": VAL,
        "data__val_batch_size": 4,  # Three batches, so one rank has none at the end.
        "optimizer": {"type": "AdamW", "lr": 0.01},
        "eval": {"type": ["loss", "accuracy"], "save_best": "loss"},
        "log": "1 iters",
    },
)
FSDP = changed(PLAIN, {"dist": {"mode": "fsdp", "shard": ["Block"]}})
slow = pytest.mark.slow


def case(name, *marks, **changes):
    return pytest.param(changes, id=name, marks=marks)


@pytest.mark.parametrize(
    "changes",
    [
        case(
            "together",
            model__norm=True,
            accumulate=2,
            grad_clip=0.1,
            hooks=[{"type": "ema", "momentum": 0.3}],
        ),
        case("tied", model__tied=True),
        case("bf16", slow, bf16=True),
        case("fp16", slow, fp16={"loss_scale": 128}, grad_clip=0.1),
        case("max_norm", slow, grad_clip={"max_norm": 0.01, "norm_type": "inf"}),
        case("frozen", slow, freeze=["blocks.0", "stem"]),
        case(
            "unfrozen",
            slow,
            freeze="blocks.0",
            hooks=[call("toys.awkward.Thawing", at=2, module="blocks.0")],
        ),
        case("val_phase", slow, workflow=[["train", 1], ["val", 1]]),
    ],
)
def test_two_ranks_match_ddp(lab, changes):
    ddp = lab.script(PLAIN, **changes).run(ranks=2, work="ddp")
    fsdp = lab.script(FSDP, **changes).run(ranks=2, work="fsdp")
    assert len(fsdp.column("loss")) == 6
    for name in ("loss", "grad_norm"):
        assert_same(fsdp.column(name), ddp.column(name), 1e-4)
    assert_same(fsdp.metrics, ddp.metrics, 1e-3)
    # Ahead of BatchNorm a bias has no gradient, and Adam magnifies rounding errors.
    for name, weight in ddp.weights.items():
        assert type(fsdp.weights[name]) is torch.Tensor
        if not ("model__norm" in changes and name.endswith(("linear.bias", "_mean"))):
            torch.testing.assert_close(fsdp.weights[name], weight, rtol=0, atol=1e-4)


@slow
def test_a_compiled_model_trains_alike_and_resumes_exactly(lab):
    changes = {"model": call("toys.sharded.Plain")}
    eager = lab.script(FSDP, **changes).run(ranks=2, work="eager")
    script = lab.script(FSDP, **changes, compile=True)
    env = {"TORCHINDUCTOR_CACHE_DIR": lab.folder / "kernels"}
    compiled = script.run(ranks=2, work="unbroken", env=env)
    assert any((lab.folder / "kernels").rglob("*.py"))
    assert_same(compiled.column("loss"), eager.column("loss"), 1e-4)
    resumed = script.run("--resume-from", "unbroken/epoch_1.dcp", ranks=2, env=env)
    assert_same(resumed.weights, compiled.weights)


OPTIMIZERS = [
    "ASGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "SGD",
]


@slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_accepted_optimizer_resumes(lab, name):
    script = lab.script(FSDP, optimizer={"type": name, "lr": 0.01}, epochs=1)
    assert script.run(env={"TRIP": "step 1 SIGTERM"}).status == "stopped"
    assert_same_run(script.run(), script.run(work="unbroken"))


def test_each_of_two_ranks_holds_half(lab):
    changes = {"model__width": 64, "hooks": [call("toys.sharded.Footprint")]}
    lab.script(PLAIN, **changes).run(work="ddp", env={"TRACE": "whole"})
    _, *whole = read_trace(lab.folder / "whole", "bytes")[0]
    script = lab.script(FSDP, **changes)
    script.run(ranks=2, env={"TRACE": "halves"})
    # Shards that are cut from an ordinary file must not keep all of it alive.
    longer = lab.script(FSDP, **changes, epochs=3)
    start = ["--resume-from", "ddp/latest.pth"]
    longer.run(*start, ranks=2, work="on", env={"TRACE": "halves"})
    rows = read_trace(lab.folder / "halves", "bytes")
    assert sorted(rank for rank, *_ in rows) == [0] * 9 + [1] * 9
    for _, *own in rows:
        assert own == pytest.approx([size / 2 for size in whole], rel=0.02)


@pytest.mark.parametrize("clip", [None, pytest.param(1.0, marks=slow)])
def test_an_overflow_in_one_shard_skips_the_update_everywhere(lab, clip):
    changes = {"model": call("toys.sharded.Overflowing"), "grad_clip": clip}
    changes |= {
        "fp16": {"loss_scale": {"init_scale": 64}},
        "optimizer": BASE["optimizer"],
    }
    ddp = lab.script(PLAIN, **changes).run(ranks=2, work="ddp")
    fsdp = lab.script(FSDP, **changes, dist="fsdp").run(ranks=2)
    assert fsdp.column("skipped") == [0, 1, 1, 1, 1, 1]
    assert fsdp.checkpoint()["scaler"]["scale"] == 32
    assert_same(fsdp.weights, ddp.weights, 1e-3)


@pytest.mark.parametrize(
    ("half", "dtype", "norm"),
    [
        ({"bf16": True}, "bfloat16", True),
        pytest.param({"fp16": {"loss_scale": 64}}, "float16", False, marks=slow),
    ],
)
def test_low_precision_params(lab, half, dtype, norm):
    changes = half | {"model__norm": norm, "optimizer": BASE["optimizer"]}
    usual = lab.script(FSDP, **changes).run(ranks=2, work="usual")
    script = lab.script(FSDP, **changes, dist__low_precision_params=True)
    low = script.run(ranks=2, env={"TRACE": "trace"})
    blocks = read_trace(lab.folder / "trace", "block")
    assert {seen for _, seen in blocks} == {f"torch.{dtype}"}
    assert {seen for (seen,) in read_trace(lab.folder / "trace", "input")} == {
        "torch.float32"
    }
    assert low.weights["blocks.0.linear.weight"].dtype == torch.float32
    assert_same(low.column("loss"), usual.column("loss"), 0.05)
    tested = script.run("--test", "work/latest.pth")
    assert_same(tested.test_metrics, low.metrics, 1e-6)


def test_activation_checkpointing_recomputes_and_changes_nothing(lab):
    runs, passes = [], []
    for number, choice in enumerate((None, True)):
        script = lab.script(FSDP, dist__activation_checkpointing=choice)
        env = {"TRACE": f"trace{number}"}
        runs.append(script.run("--no-validate", ranks=2, work=str(number), env=env))
        passes.append(len(read_trace(lab.folder / env["TRACE"], "block")))
    assert passes == [24, 48]
    assert_same_run(*runs)


def test_ranks_may_use_different_parameters(lab):
    changes = {"model": call("toys.models.Moody", spare=True), "optimizer": "SGD"}
    changes |= {
        "dist__find_unused_parameters": True,
        "optimizer": {"type": "SGD", "lr": 0.1},
    }
    ddp = lab.script(PLAIN, **changes).run(ranks=2, work="ddp")
    fsdp = lab.script(FSDP, **changes, dist__shard=None).run(ranks=2)
    assert_same(fsdp.weights, ddp.weights, 1e-4)


def test_scores_do_not_depend_on_the_rank_count(lab):
    script = lab.script(
        FSDP, eval__type=["accuracy", "loss", ref("toys.hooks.hit_rate")]
    )
    trained = script.run(ranks=2)
    predictions = set()
    for ranks, name in ((1, "epoch_2.dcp"), (2, "epoch_2.dcp"), (4, "latest.pth")):
        tested = script.run("--test", f"work/{name}", ranks=ranks)
        assert_same(tested.test_metrics, trained.metrics, 1e-6)
        predictions.add((tested.folder / "test" / "predictions.json").read_text())
    assert len(predictions) == 1


def test_load_from_takes_files_and_folders(lab):
    first = lab.script(FSDP).run(work="first")
    still = {"optimizer": {"type": "SGD", "lr": 0.0}, "epochs": 1}
    start = {"path": "first/latest.pth", "skip": ["head"]}
    script = lab.script(FSDP, **still, load_from=start)
    for work, flags in (("a", []), ("b", ["--load-from", "first/epoch_2.dcp"])):
        weights = script.run(*flags, ranks=2, work=work).weights
        for name, weight in first.weights.items():
            assert torch.equal(weights[name], weight) != name.startswith("head"), name


@pytest.mark.parametrize("background", [False, pytest.param(True, marks=slow)])
def test_smoke(lab, background):
    result = lab.script(FSDP, checkpoint__async=background).run("--smoke", ranks=2)
    assert "Resumed from" in result.output
    assert "Warning" not in result.output
    assert not result.folder.exists()


def test_an_unknown_class_is_named(lab):
    result = lab.script(FSDP, dist__shard=["Blok"]).fail(ranks=2)
    assert "no module of class ['Blok']" in result.output
    assert "'Block'" in result.output


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": "Adafactor"}, "Adafactor cannot update"),
        ({"optimizer": "LBFGS"}, "LBFGS cannot update"),
        ({"optimizer": "SparseAdam"}, "SparseAdam cannot update"),
        ({"optimizer": call("torch.optim.Rprop")}, "Rprop cannot update"),
        ({"optimizer": {"type": "sgd", "fused": True}}, "fused SGD cannot"),
        ({"optimizer": call("torch.optim.Adagrad", fused=True)}, "fused Adagrad"),
        ({"channels_last": True}, "laid out `channels_last`"),
        ({"device": "mps"}, "does not run on `mps`"),
        ({"dist__low_precision_params": True}, "no effect without `fp16` or `bf16`"),
        (
            {"dist": {"mode": "fsdp", "low_precision_params": True}, "bf16": True},
            "`low_precision_params` needs the classes in `shard`",
        ),
        (
            {"dist": {"mode": "fsdp", "activation_checkpointing": True}},
            "needs the classes in `shard`",
        ),
    ],
)
def test_refusals(lab, changes, message):
    assert message in lab.error(FSDP, **changes)


def test_dp_refuses_to_copy_a_compiled_model(lab):
    assert "cannot copy a compiled model" in lab.error(dist="dp", gpus=2, compile=True)


def test_a_script_holds_only_what_it_uses(lab):
    text = lab.text(FSDP)
    for word in ("Writer", "async_save", "ThreadPool", "MixedPrecision", "recomputed"):
        assert word not in text
    assert "import checkpoint" not in lab.text(PLAIN, checkpoint__async=True)
