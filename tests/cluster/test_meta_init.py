"""`dist.meta_init` gives the model's own initial weights, and never holds them all."""

import pytest
import torch

from lab import BASE, VAL, assert_same, assert_same_run, call, changed
from toys.faults import read_trace

META = changed(
    BASE,
    {
        "model": call("toys.sharded.Stack", norm=True, tied=True),
        "dist": {"mode": "fsdp", "shard": ["Block"], "meta_init": True},
        "data__val": VAL,
        "eval": {"type": "loss", "save_best": "loss"},
    },
)
STILL = {"optimizer": {"type": "SGD", "lr": 0.0}, "epochs": 1}


def test_weights_are_the_constructors_on_any_count_of_ranks(lab):
    model = call("toys.sharded.Particular", tied=True)
    script = lab.script(META, model=model, dist__find_unused_parameters=True, **STILL)
    weights = script.run(ranks=2, env={"TRACE": "trace"}).weights
    assert max(share for (share,) in read_trace(lab.folder / "trace", "real")) < 0.06
    assert_same(script.run(work="one").weights, weights)
    layers = torch.stack([weights[f"layers.{n}.weight"] for n in range(40)])
    assert [layers.mean(), layers.std()] == pytest.approx([1, 0.1], abs=0.005)
    assert len(layers[:, 0, 0].unique()) == 40
    assert weights["gain"].tolist() == [7] * 4
    assert weights["blocks.1.table"].equal(torch.linspace(0.5, 1.5, 8))


@pytest.mark.slow
def test_loaded_weights_train_as_without_it_and_resume_exactly(lab):
    lab.script(META, dist__meta_init=None).run(work="start")
    flags = ["--load-from", "start/latest.pth"]
    usual = lab.script(META, dist__meta_init=None).run(*flags, ranks=2, work="usual")
    script = lab.script(META)
    assert (
        script.run(*flags, ranks=2, env={"TRIP": "step 2 SIGTERM"}).status == "stopped"
    )
    assert_same_run(script.run(*flags, ranks=2), usual)
    for name in ("latest.pth", "epoch_2.dcp"):
        tested = script.run("--test", f"work/{name}", ranks=2)
        assert_same(tested.test_metrics, usual.metrics, 1e-6)
    assert not list(tested.folder.glob("**/tmp*"))


def test_a_weight_that_is_computed_from_another_is_named(lab):
    script = lab.script(META, model=call("toys.sharded.Particular", derived=True))
    assert "copy.0 is computed from another module's" in script.fail().output


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        call("timm.create_model", model_name="test_vit", num_classes=3),
        call(
            "transformers.ViTModel",
            config=call(
                "transformers.ViTConfig",
                hidden_size=48,
                num_hidden_layers=2,
                intermediate_size=64,
            ),
        ),
        call("torchvision.models.resnet18"),
    ],
    ids=["timm", "transformers", "torchvision"],
)
def test_real_models_start_as_usual(lab, model):
    changes = {"model": model, "forward": {"_ref_": "toys.sharded.idle_loss"}}
    changes |= STILL | {"eval": None, "data__val": None, "dist__shard": None}
    found = lab.script(META, **changes).run().weights
    usual = lab.script(META, **changes, dist__meta_init=None).run(work="usual").weights
    assert found.keys() == usual.keys()
    for name, weight in usual.items():
        if len(weight.unique()) == 1:
            assert found[name].equal(weight), name
        elif weight.numel() > 1000:
            assert 0.85 < found[name].std() / weight.std() < 1.15, name


def test_background_saves_are_refused(lab):
    assert "copies the whole model" in lab.error(META, checkpoint__async=True)
