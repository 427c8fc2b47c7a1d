"""Between two log lines, a step waits neither for its device nor for other ranks."""

import pytest

from lab import VAL, call
from toys.faults import read_trace

WATCHED = {
    "model": call("toys.spying.tracing_waits", model=call("toys.models.Net")),
    "data__train": call("toys.data.Points", size=1600),
    "data__val": VAL,
    "eval": "accuracy",
    "epochs": 1,
    "lr_schedule": {"policy": "CosineAnnealing", "by_epoch": False},
    "grad_clip": 1,
}


def steps_with(kind, lab, ranks, **changes):
    path = lab.new_file("trace")
    lab.script(**WATCHED | changes).run(ranks=ranks, env={"TRACE": path})
    return {step for (step,) in read_trace(path, kind) if step > 0}


@pytest.mark.both_forms
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"bf16": True, "accumulate": 2, "hooks": ["ema"]},
        {"hooks": [call("toys.hooks.Recorder")]},
    ],
)
def test_tensors_are_read_at_log_lines_only(lab, changes):
    assert steps_with("read", lab, 1, **changes) == set(range(50, 401, 50))


@pytest.mark.both_forms
def test_ranks_meet_at_log_lines_and_seldom_between(lab):
    steps = steps_with("collective", lab, 2)
    lines = {50, 100, 150, 200}
    assert steps >= lines
    assert len({step for step in steps - lines if step > 50}) <= 3


@pytest.mark.both_forms
def test_the_users_optimizer_clears_its_own_gradients(lab):
    path = lab.new_file("trace")
    optimizer = call("toys.models.CountingSgd", lr=0.1)
    result = lab.script(optimizer=optimizer).run(env={"TRACE": path})
    assert len(read_trace(path, "zero_grad")) == result.checkpoint()["meta"]["iter"]
