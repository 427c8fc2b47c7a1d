"""What `state_dict` and `load_state_dict` can carry, a script can; from any tool's file."""

import argparse
import collections
import pathlib

import numpy as np
import pytest
import torch

from lab import VAL, assert_same, assert_same_run, call
from toys.models import Net

pytestmark = pytest.mark.both_forms
EMA = [{"type": "ema", "momentum": 0.3}]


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
    assert_same(second.run().weights, second.run(work="whole").weights, 1e-3)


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
