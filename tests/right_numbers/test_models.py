"""What is scored and saved is a model that training could have made."""

import itertools

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from lab import VAL, assert_same_result, call
from parts.schedules.ema_rates import quickly_falling_rate
from parts.training.compiling import compile_with_children
from runtime.features.paramwise import multipliers_of
from toys import pitfalls


def test_the_bare_average_warms_up_as_timms_does():
    from timm.utils import ModelEmaV3

    theirs = ModelEmaV3(nn.Linear(1, 1), decay=1 - 0.0002, use_warmup=True)
    for updates in (0, 1, 500, 10**6):
        rate = 1 - theirs.get_decay(updates + 1)
        assert quickly_falling_rate(0.0002, updates) == pytest.approx(rate)


@pytest.mark.both_forms
def test_a_bare_average_forgets_its_start(lab):
    spec = {"epochs": 8, "lr_schedule": {"policy": "step", "step": [2], "gamma": 1e-9}}
    trained = lab.script(**spec).run(work="trained").weights
    result = lab.script(**spec, hooks=["ema"]).run()
    assert "WARNING" not in result.output
    for name in ("head.weight", "head.bias"):
        assert result.weights[name].allclose(trained[name], atol=0.02)


def test_a_momentum_that_leaves_the_start_is_warned_of(lab):
    result = lab.script(hooks=[{"type": "ema", "momentum": 0.0002}]).run()
    assert (
        "`ema` will still be 100% the weights that the run began with" in result.output
    )


@pytest.mark.mostly_slow
@pytest.mark.parametrize("buffers", [False, True])
def test_spectral_norm_fits_the_average_in_both_forms_and_after_a_kill(lab, buffers):
    spec = {
        "model": call("toys.pitfalls.Normed"),
        "hooks": [{"type": "ema", "momentum": 0.1, "warm_up": 0, "buffers": buffers}],
        "optimizer": {"type": "Adam", "lr": 0.2},
        "data__val": VAL,
        "eval": "loss",
    }
    unbroken = lab.script(**spec).run(work="unbroken")
    for form in ("full", "plain"):
        script = lab.script(**spec, script=form)
        script.fail(env={"TRIP": "step 9 SIGKILL"}, work=form)
        assert_same_result(script.run(work=form), unbroken)
    model = pitfalls.Normed().eval()
    model.load_state_dict(unbroken.weights)
    model(torch.zeros(1, 4))
    norms = [torch.linalg.matrix_norm(model[i].weight, 2).item() for i in (0, 2)]
    assert norms == pytest.approx([1, 1], abs=0.01)


def test_a_frozen_backbones_statistics_stay_or_the_run_stops(lab):
    probe = {"model": call("toys.pitfalls.Probe")}
    failed = lab.script(**probe).fail()
    assert "Name it in `freeze`" in failed.output and not failed.checkpoints
    assert not lab.script(**probe, freeze=["0"]).run().weights["0.running_mean"].any()


def test_a_parameter_without_a_gradient_is_named(lab):
    output = lab.script(model=call("toys.pitfalls.Forgetful")).run().output
    assert "2 parameters, such as adapter.weight, have had no gradient" in output


def test_parameters_of_16_bits_train_only_where_the_spec_says_so(lab):
    half = {"model": call("toys.pitfalls.InBfloat16")}
    assert "`dtype` float32" in lab.script(**half).fail().output
    assert lab.script(**half, half_parameters=True).run().status == "finished"


def real_models():
    import timm
    import transformers

    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 8}
    sizes |= {"vocab_size": 9, "intermediate_size": 8}
    names = "convnextv2_atto resnetv2_50d_evos resnetv2_50d_frn nf_resnet26 vit_tiny_patch16_224"
    with torch.device("meta"):
        yield nn.Sequential(nn.RMSNorm([4, 8]), nn.Linear(4, 4), nn.LayerNorm([2, 2]))
        yield from (timm.create_model(name) for name in names.split())
        yield nn.Sequential(timm.layers.RmsNorm(4), timm.layers.SimpleNorm(4))
        yield transformers.LlamaModel(transformers.LlamaConfig(**sizes))
        yield transformers.T5Model(transformers.T5Config(num_layers=1))
        yield transformers.BertModel(transformers.BertConfig(**sizes))


@pytest.mark.slow
def test_norm_decay_mult_spares_every_norm_and_nothing_else():
    layers = (nn.Linear, nn.Conv2d, nn.Embedding)
    for model in real_models():
        for name, _ in model.named_parameters():
            owner = model.get_submodule(name.rpartition(".")[0])
            is_token = name in ("cls_token", "pos_embed")
            is_norm = not (isinstance(owner, layers) or is_token)
            decay = multipliers_of(model, name, {"norm_decay_mult": 0})[1]
            assert decay == (0 if is_norm else 1), (type(model), name)


def layers_of_each_kind():
    convolutions = [
        nn.Conv2d(1, 4, 1),
        nn.Conv2d(4, 4, 1, groups=4),
        nn.Conv2d(4, 2, 1),
    ]
    return nn.Sequential(*convolutions, nn.BatchNorm2d(2), nn.RMSNorm(2))


RULES = {
    "bias_lr_mult": 2,
    "bias_decay_mult": 0.3,
    "norm_decay_mult": 0.5,
    "dwconv_decay_mult": 0.7,
}
SUBSETS = [
    dict(chosen)
    for n in (1, 2, 3, 4)
    for chosen in itertools.combinations(RULES.items(), n)
]


@pytest.mark.slow
@pytest.mark.both_forms
@pytest.mark.parametrize("rules", SUBSETS, ids=" ".join)
def test_groups_in_mmengines_convention_are_mmengines(lab, rules):
    from mmengine.optim import build_optim_wrapper

    optimizer = {"type": "SGD", "lr": 1.0, "weight_decay": 1.0}
    model = layers_of_each_kind()
    config = {"type": "OptimWrapper", "optimizer": optimizer, "paramwise_cfg": rules}
    groups = build_optim_wrapper(model, config).optimizer.param_groups
    theirs = {p: (g["lr"], g["weight_decay"]) for g in groups for p in g["params"]}
    paramwise = rules | {"convention": "mmengine"}
    script = lab.script(optimizer=optimizer | {"paramwise": paramwise})
    names = {"__name__": "train", "__file__": str(script.path)}
    exec(script.text.replace("@dataclass\n", ""), names)  # noqa: S102
    given = [names["PARAMWISE"]] if lab.form == "full" else []
    groups = names["parameter_groups"](model, *given)
    assert {
        p: (g["lr_mult"], g["decay_mult"]) for g in groups for p in g["params"]
    } == theirs


def test_sub_modules_that_a_step_calls_by_themselves_are_compiled():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model = nn.Module()
    model.players = nn.ModuleDict(
        {"critic": pitfalls.Tagger(), "artist": nn.Linear(2, 2)}
    )
    compile_with_children(model, backend=backend)
    model.players["critic"](torch.zeros(1, 2, dtype=torch.long))
    assert graphs
    graphs.clear()
    model.players["artist"](torch.zeros(1, 2))
    assert graphs


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vision", "prompt"])
def test_each_exported_file_loads_where_it_is_meant_to(lab, kind):
    spec = {
        "model": call("toys.pitfalls.hub_model", kind=kind),
        "data__train": call("toys.pitfalls.hub_samples", kind=kind),
        "select": {"inputs": ["pixel_values" if kind == "vision" else "input_ids"]}
        | {"targets": "labels", "output": "logits"},
    }
    script = lab.script(**spec, export=["safetensors", "pretrained"], epochs=1)
    trained = script.run()
    script.run("--export", "work/latest.pth")
    files = sorted((trained.folder / "export").glob("[ms]*.safetensors"))
    assert load_file(files[-1]).keys() == trained.weights.keys()
