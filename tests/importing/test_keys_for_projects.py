"""Keys that imported specs need, on models that need no project."""

import functools
import http.server
import math
import threading

import pytest
import torch
from import_support import opencv
from rate_checks import assert_real_rates

from lab import VAL, assert_same, assert_same_run, ref
from parts.schedules.phases import Phase, chain_phases, linear_phase
from toys.data import Points
from toys.models import Net


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dist": "dp", "gpus": 2, "data__collate": "mmcv"}, "cannot split"),
        ({"eval": "evaluator", "data__val": VAL}, "needs `eval.evaluator`"),
        ({"prepare_model": ref("a.b"), "export": "onnx"}, "without `prepare_model`"),
        (
            {
                "data__val": VAL,
                "eval": {"type": "accuracy", "dynamic_intervals": [[4, 1], [2, 1]]},
            },
            "rising counts",
        ),
        ({"model__width": {"_tuple_": 3}}, "`_tuple_` takes a list"),
        ({"lr_schedule": [{"policy": "linear", "begin": 2, "end": 2}]}, "come after"),
        ({"lr_schedule": [{"policy": "linear", "end": 0.5}]}, "parts of epochs"),
        ({"lr_schedule": [{"policy": "linear", "gamma": 2}]}, "unknown key `gamma`"),
        ({"lr_schedule": [{"_ref_": "a.b"}]}, "cannot be a phase"),
        (
            {"lr_schedule": [{"policy": "linear", "unit": "iters", "smooth": True}]},
            "no effect",
        ),
        (
            {
                "epochs": None,
                "iters": 9,
                "lr_schedule": [{"policy": "linear", "unit": "epochs"}],
            },
            "never apply",
        ),
    ],
)
def test_what_cannot_work_is_refused(lab, changes, message):
    assert message in lab.error(**changes)


@pytest.mark.slow
def test_phases_give_mmengines_values(tmp_path, pytestconfig):
    epochs = {"type": "EpochBasedTrainLoop", "max_epochs": 9}
    smooth, by_iter = {"convert_to_iter_based": True}, {"by_epoch": False}
    warm_up = {"type": "LinearLR", "start_factor": 0.01, "end": 12} | by_iter
    lists = [
        [warm_up, {"type": "CosineAnnealingLR", "eta_min": 1e-3}],
        [{"type": "CosineAnnealingLR", "T_max": 2, "eta_min_ratio": 0.1}, warm_up],
        [
            {"type": "LinearLR", "end": 1.5, "end_factor": 0.5} | smooth,
            {"type": "MultiStepLR", "begin": 2, "milestones": [1, 3, 3]} | smooth,
            {"type": "CosineAnnealingMomentum", "T_max": 4, "eta_min": 0.8, "end": 4}
            | smooth,
        ],
        [
            {"type": "ConstantLR", "end": 3},
            {"type": "StepLR", "step_size": 2, "gamma": 0.5},
            {"type": "ExponentialLR", "gamma": 0.99, "begin": 7, "end": 30} | by_iter,
            {"type": "PolyLR", "power": 0.9, "eta_min": 1e-5, "begin": 4},
        ],
        [{"type": "OneCycleLR", "eta_max": 0.1, "total_steps": 45} | by_iter],
        [
            {"type": "OneCycleLR", "eta_max": 0.1, "total_steps": 9, "pct_start": 0.35}
            | {"three_phase": True, "anneal_strategy": "linear", "div_factor": 5}
        ],
    ]
    schedules = [{"train_cfg": epochs, "param_scheduler": each} for each in lists]
    assert_real_rates(schedules, tmp_path, [opencv(pytestconfig)])


def test_a_phase_has_one_value_per_position_in_any_order_of_asking():
    rise = Phase(linear_phase, 0, 5, 1, (0.2, 1.0))
    values = [chain_phases(1.0, position, rise) for position in (3, 9, 0, 3)]
    assert values == pytest.approx([0.8, 1.0, 0.2, 0.8])


def test_phases_resume_exactly(lab):
    phases = [
        {"policy": "quadratic", "end": 1, "smooth": True},
        {"policy": "CosineAnnealing", "unit": "iters", "begin": 6, "min_lr": 0.01},
    ]
    script = lab.script(lr_schedule=phases, log="1 iter")
    whole = script.run()
    assert whole.column("lr")[:6] == pytest.approx([n * n / 360 for n in range(1, 7)])
    resumed = script.run("--resume-from", whole.folder / "epoch_1.pth", work="again")
    assert resumed.column("lr")[-6:] == whole.column("lr")[-6:]
    assert_same(resumed.weights, whole.weights)


def test_evaluations_come_closer_from_a_given_count_on(lab):
    options = {"type": "accuracy", "every": "3 epochs", "dynamic_intervals": [[7, 1]]}
    result = lab.script(epochs=9, data__val=VAL, eval=options).run()
    assert result.column("epoch", "val") == [3, 6, 7, 8, 9]


def test_a_prepared_model_is_what_trains(lab):
    lab.write(
        "widen.py",
        "def drop_head(model):\n    del model.head.bias\n    model.head.bias = None",
    )
    result = lab.script(prepare_model=ref("widen.drop_head")).run()
    assert "head.weight" in result.weights and "head.bias" not in result.weights


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ({"ramp": "exp"}, lambda i: 0.1 + 0.9 * math.exp(-(1 + i) / 3)),
        ({"ramp": "inverse"}, lambda i: max(0.1, 3 / (3 + i))),
        ({"ramp": "inverse", "copies": 4}, lambda i: 3 / max(3, i)),
    ],
)
def test_an_average_follows_its_ramp(lab, options, rate):
    hook = {"type": "ema", "momentum": 0.1, "gamma": 3} | options
    script = lab.script(hooks=[hook], checkpoint="1 iter", epochs=None, iters=7)
    result = script.run()
    states = [result.checkpoint(f"iter_{n}.pth") for n in range(1, 8)]
    for i in range(1, 7):
        before, after = (s["state_dict"]["head.bias"] for s in states[i - 1 : i + 1])
        expected = before.lerp(states[i]["ema"]["raw"]["head.bias"], rate(i))
        assert_same(after, expected, 1e-5)


@pytest.mark.parametrize("ranks", [1, 2])
def test_precise_bn_measures_the_data_and_resumes(lab, ranks):
    script = lab.script(
        model__noisy=True, data__train__size=16, hooks=["precise_bn"], epochs=3
    )
    whole = script.run(work="whole", ranks=ranks)
    model = Net(noisy=True)
    model.load_state_dict(whole.weights)
    points = torch.stack([Points(size=16)[index][0] for index in range(16)])
    mean = model.body[:2](points).mean(0).detach()
    torch.testing.assert_close(model.body[2].running_mean, mean)
    script.run(ranks=ranks, env={"TRIP": "step 4 SIGTERM"})
    assert_same_run(whole, script.run(ranks=ranks))


def test_weights_are_downloaded_once(lab):
    trained = lab.script().run(work="served")
    files = functools.partial(
        http.server.SimpleHTTPRequestHandler, directory=trained.folder
    )
    env = {"TORCH_HOME": lab.folder / "hub", "no_proxy": "127.0.0.1"}
    with http.server.HTTPServer(("127.0.0.1", 0), files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        script = lab.script(load_from=f"{address}/latest.pth", optimizer__lr=0)
        first = script.run(ranks=2, env=env)
        gone = script.fail("--load-from", f"{address}/no.pth", work="gone", env=env)
        server.shutdown()
    assert f"Cannot download {address}/no.pth" in gone.output
    assert_same(first.weights, trained.weights)
    assert_same(script.run(work="again", env=env).weights, trained.weights)
