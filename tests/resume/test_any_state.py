"""What `state_dict` and `load_state_dict` can carry, a script can; from any tool's file."""

import argparse
import collections
import pathlib
import random

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from lab import ROOT, VAL, assert_same, assert_same_run, call
from toys.awkward import Composed
from toys.data import Points
from toys.models import Net

EMA = [{"type": "ema", "momentum": 0.3}]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("model", "ranks", "changes"),
    [
        ("Lazy", 1, {"hooks": EMA}),
        ("Growing", 2, {"hooks": EMA, "data__val_batch_size": 7}),
        ("Sharing", 2, {}),
        ("Linked", 1, {}),  # torch's DDP cannot broadcast its sparse buffer
        ("Sparse", 1, {"optimizer": "SparseAdam", "hooks": EMA}),
    ],
)
def test_saving_resuming_scoring_and_testing(lab, model, ranks, changes):
    script = lab.script(
        model=call(f"toys.awkward.{model}"),
        data__val=VAL,
        eval=["accuracy", "loss"],
        accumulate=4,
        log="1 iter",
        **changes,
    )
    whole = script.run(ranks=ranks, work="whole")
    assert script.run(ranks=ranks, env={"TRIP": "step 2 SIGTERM"}).status == "stopped"
    assert_same_run(whole, script.run(ranks=ranks))
    tested = script.run("--test", "work/latest.pth")
    assert tested.test_metrics == pytest.approx(whole.metrics)


def test_a_loss_scale_is_saved_alike_by_a_resume_that_only_evaluates(lab):
    script = lab.script(fp16={"loss_scale": 512}, data__val=VAL, eval="loss", epochs=1)
    assert script.run(env={"TRIP": "evaluate 1 SIGTERM"}).status == "stopped"
    assert_same_run(script.run(work="whole"), script.run())


def train_plainly(parts):
    model = Composed(parts)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for points, labels in [*DataLoader(Points(size=16), 4)] * 2:
        cross_entropy(model(points), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    points, labels = next(iter(DataLoader(Points(size=11, seed=1), 11)))
    return model, cross_entropy(model.eval()(points), labels).item()


@pytest.mark.mostly_slow
@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_state_trains_and_resumes_as_in_plain_pytorch(lab, seed):
    draw = random.Random(seed)
    parts = [part for part in Composed.PARTS if draw.random() < 0.6]
    model, loss = train_plainly(parts)
    script = lab.script(
        model=call("toys.awkward.Composed", parts=parts),
        data__train__size=16,
        data__shuffle=False,
        data__val=VAL,
        optimizer={"type": "SGD", "lr": 0.1, "fused": False},
        eval="loss",
        log="1 iter",
        hooks=[{"type": "ema", "momentum": 1, "warm_up": 0}] * (seed % 2),
    )
    stopped = script.run(env={"TRIP": f"step {draw.randint(1, 6)} SIGTERM"})
    assert stopped.status == "stopped"
    assert_same(dict(script.run().weights), dict(model.state_dict()), 1e-4)
    tested = script.run("--test", "work/latest.pth")
    assert tested.test_metrics["loss"] == pytest.approx(loss, 1e-5)


@pytest.mark.parametrize("layouts", [(True, False), (False, True)])
def test_restored_state_takes_its_parameters_layout(lab, layouts):
    first, second = (
        lab.script(
            model=call("toys.awkward.Convolving"),
            data__train=call("toys.data.pictures", masks=True),
            optimizer={"type": "AdamW", "lr": 0.01},
            epochs=4,
            channels_last=layout,
        )
        for layout in layouts
    )
    first.run(env={"TRIP": "step 3 SIGTERM"})
    resumed = second.run("--resume-from", "work/latest.pth")
    assert_same(resumed.weights, second.run(work="whole").weights, 1e-3)


class Settings(dict):
    """As Lightning's AttributeDict and mmengine's ConfigDict are."""


class AttributeDict(Settings):
    pass


def test_weights_beside_other_objects_and_under_other_prefixes(lab):
    weights = Net().state_dict()
    compiled = Net()
    compiled.body = torch.compile(compiled.body)
    compiled.head = torch.compile(compiled.head)
    files = {
        "arguments": {
            "model": weights,
            "args": argparse.Namespace(out=pathlib.Path("a")),
        },
        "lightning": {
            "state_dict": {f"model.{name}": value for name, value in weights.items()},
            "hyper_parameters": AttributeDict(
                lr=np.float64(1), by=collections.defaultdict(list)
            ),
        },
        "compiled": dict(zip(compiled.state_dict(), weights.values(), strict=True)),
    }
    for name, content in files.items():
        torch.save(content, lab.folder / f"{name}.pth")
        result = lab.script(load_from=f"{name}.pth", optimizer__lr=0).run(work=name)
        assert_same(dict(result.weights), dict(weights))


@pytest.mark.parametrize("library", ["timm", "lightning", "mmengine"])
def test_the_files_that_real_libraries_write(lab, library):
    folder = ROOT / "tests/data/foreign"
    script = lab.script(load_from=str(folder / f"{library}.pth"), optimizer__lr=0)
    assert_same(dict(script.run().weights), dict(torch.load(folder / "bare.pth")))
