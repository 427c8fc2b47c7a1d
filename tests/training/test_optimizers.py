import inspect

import pytest
import torch

from lab import assert_same, call, ref
from specgen.language.nodes import from_plain
from specgen.language.schema import kinds, resolve, root_schema
from toys.faults import read_trace

SCHEMA = root_schema()["$defs"]["optimizer"]
TORCH = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name != "Optimizer"
}


def test_the_schema_has_torchs_optimizers_and_their_arguments():
    assert set(kinds(SCHEMA)) == set(TORCH)
    for name, kind in TORCH.items():
        known = resolve(SCHEMA, from_plain({"type": name}))["properties"]
        signature = inspect.signature(kind).parameters
        assert known.keys() - {
            "type",
            "paramwise",
            "paramwise_cfg",
            "include_loss",
        } == signature.keys() - {"params"}
        assert known["lr"]["default"] == signature["lr"].default


@pytest.mark.parametrize("name", TORCH)
def test_each_optimizer_trains_and_resumes_exactly(lab, name):
    model = call("toys.models.Matrix", sparse=name == "SparseAdam")
    script = lab.script(
        model=model, optimizer={"type": name, "lr": 0.05}, epochs=3, data__batch_size=22
    )
    whole = script.run()
    assert whole.column("loss")[-1] < whole.column("loss")[0]
    assert_same(
        whole.weights,
        script.run("--resume-from", "work/epoch_1.pth", work="again").weights,
    )


@pytest.mark.both_forms
def test_fusing_is_the_default_and_can_be_turned_off(lab):
    for options, fused in (
        ({}, True),
        ({"fused": False}, False),
        ({"foreach": True}, None),
    ):
        result = lab.script(optimizer={"type": "Adam"} | options).run(work=str(fused))
        assert result.checkpoint()["optimizer"]["param_groups"][0]["fused"] is fused


@pytest.mark.both_forms
def test_a_target_gets_the_parameter_groups_first(lab):
    rules = {"bias_lr_mult": 2}
    named = lab.script(
        optimizer={"type": "RMSprop", "lr": 0.01, "paramwise": rules}
    ).run()
    called = lab.script(
        optimizer=call("torch.optim.RMSprop", lr=0.01, paramwise=rules)
    ).run(work="called")
    assert_same(named.weights, called.weights)


@pytest.mark.both_forms
def test_parameter_rules(lab):
    rules = {
        "bias_lr_mult": 2,
        "bias_decay_mult": 0,
        "norm_decay_mult": 0.5,
        "dwconv_decay_mult": 0.25,
    }
    rules |= {
        "dcn_offset_lr_mult": 0.1,
        "bypass_duplicate": True,
        "custom_keys": {"head": {"lr_mult": 3}},
    }
    optimizer = {"type": "SGD", "lr": 0.01, "weight_decay": 0.1, "paramwise": rules}
    script = lab.script(
        model=call("toys.models.Layers"),
        optimizer=optimizer,
        hooks=[call("toys.hooks.Groups")],
    )
    script.run(env={"TRACE": "trace"})
    groups, settings = read_trace(lab.folder / "trace", "groups")[0]
    expected = {
        "body.0.weight": (1, 1),
        "body.0.bias": (2, 0),
        "body.2.bias": (1, 0.5),
        "head.bias": (3, 1),
        "depthwise.weight": (1, 0.25),
        "depthwise.bias": (2, 0.25),
        "grey.weight": (1, 1),
        "dcn.conv_offset.bias": (0.1, 1),
    }
    for name, (lr_mult, decay_mult) in expected.items():
        assert settings[name] == pytest.approx([0.01 * lr_mult, 0.1 * decay_mult]), name
    assert groups == len(set(expected.values()))


def test_a_function_can_make_the_groups(lab):
    result = lab.script(optimizer__paramwise=ref("toys.models.two_groups")).run()
    before = result.checkpoint("epoch_1.pth")["state_dict"]
    assert torch.equal(before["head.weight"], result.weights["head.weight"])
    assert not torch.equal(before["body.0.weight"], result.weights["body.0.weight"])


def test_frozen_parameters_and_their_norms_stay_as_they_are(lab):
    changes = {
        "model": call("toys.models.Net", noisy=True),
        "data__val": call("toys.data.Points"),
        "eval": "accuracy",
    }
    result = lab.script(**changes, freeze="body").run(ranks=2)
    before = result.checkpoint("epoch_1.pth")["state_dict"]
    assert {
        name for name in before if not torch.equal(before[name], result.weights[name])
    } == {"head.weight", "head.bias"}
    assert result.weights["body.2.num_batches_tracked"] == 0
    assert (
        "'bdy.*' fits no parameter. Modules: body, head"
        in lab.script(freeze=["bdy.*"]).fail(work="other").output
    )


@pytest.mark.both_forms
def test_the_rate_scales_with_the_global_batch(lab):
    assert lab.script(auto_scale_lr=16, accumulate=2).run(ranks=2).column("lr") == [
        0.05,
        0.05,
    ]


@pytest.mark.both_forms
def test_a_function_can_be_the_schedule(lab):
    halving = ref("toys.models.halving")
    result = lab.script(
        lr_schedule=halving, momentum_schedule=halving, log="1 iter"
    ).run()
    assert result.column("lr") == pytest.approx(
        [0.1 * 0.5 ** (i / 12) for i in range(12)]
    )
    assert result.column("momentum") == pytest.approx(
        [0.9 * 0.5 ** (i / 12) for i in range(12)]
    )


@pytest.mark.both_forms
def test_a_warm_up_may_have_no_length(lab):
    assert (
        lab.script(
            lr_schedule={"policy": "fixed", "warmup": "linear", "warmup_iters": 0},
            log="1 iter",
        )
        .run()
        .column("lr")
        == [0.1] * 12
    )


def test_a_shared_parameter_can_be_refused_as_in_mmcv(lab):
    script = lab.script(
        model=call("toys.models.Layers"),
        optimizer__paramwise={"bypass_duplicate": False},
    )
    assert "tied.weight is also head.weight" in script.fail().output


@pytest.mark.both_forms
def test_a_lazy_module_trains_with_momentum(lab):
    losses = (
        lab.script(model=call("torch.nn.LazyLinear", out_features=3))
        .run()
        .column("loss")
    )
    assert losses[1] < losses[0]
