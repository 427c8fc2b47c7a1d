"""Whole batches, generators of the user's own, and workers that do not wait."""

import tracemalloc

import numpy as np
import pytest
import torch

from lab import BASE, assert_same_run, call, changed, ref, wait_until
from toys.faults import read_trace

NUMBERED = call("toys.streams.Numbered")
WITNESSED = changed(
    BASE, {"model": call("toys.streams.Witness"), "data__train": NUMBERED}
)
EVALUATED = changed(
    WITNESSED, {"data__val": NUMBERED | {"role": "val"}, "eval": "accuracy"}
)
TRACED = {"TRACE": "trace"}


def draws(lab, kind="step"):
    return [x for line in read_trace(lab.folder / "trace", kind) for x in line[2]]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("Batched", {}, 0.5),
        ("Batched", {"data__workers": 1}, 0.5),
        ("Overriding", {}, 0.25),
        ("Ready", {}, 0.25),
        ("Ready", {"data__collate": ref("toys.streams.as_it_is")}, 0.75),
    ],
)
def test_getitems_is_used_where_it_gives_what_collate_takes(
    lab, name, options, expected
):
    dataset = call(f"toys.streams.{name}")
    lab.script(EVALUATED, data__train=dataset, data__val=dataset, **options).run(
        env=TRACED
    )
    assert draws(lab) == draws(lab, "scored") == [expected] * 48


@pytest.mark.parametrize(
    ("train", "function", "workers"),
    [
        (NUMBERED, "reseed", 0),
        ([NUMBERED, NUMBERED], "reseed", 2),
        pytest.param(
            call("toys.streams.Augmented"),
            "reseed_albumentations",
            2,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_own_generators_differ_everywhere_and_resume(lab, train, function, workers):
    options = {
        "data__reseed": ref(f"toys.streams.{function}"),
        "data__workers": workers,
    }
    script = lab.script(WITNESSED, data__train=train, **options, log="1 iter")
    unbroken = script.run(ranks=2, work="unbroken", env=TRACED)
    assert len(set(draws(lab))) == len(draws(lab)) >= 48
    script.run(ranks=2, env={"TRIP": "step 2 SIGTERM"})
    assert_same_run(unbroken, script.run(ranks=2))


def test_every_evaluation_draws_alike_from_an_own_generator(lab):
    lab.script(EVALUATED, data__reseed=ref("toys.streams.reseed")).run(env=TRACED)
    scored = draws(lab, "scored")
    assert scored[:24] == scored[24:] and len(set(scored)) == 24


@pytest.mark.slow
@pytest.mark.parametrize("train", [NUMBERED, call("toys.streams.OwnGenerator")])
def test_spawned_workers_give_the_same_run(lab, train):
    script = lab.script(
        EVALUATED,
        vars={"offset": 0},
        epochs=1,
        data__train=train,
        data__val=train,
        data__split="dataset",
        data__workers=2,
        data__reseed=call("toys.streams.reseed", _partial_=True, offset="${offset}"),
    )
    forked = script.run("--offset", 5, work="forked")
    start = 'if __name__ == "__main__":\n'
    spawning = f'{start}    multiprocessing.set_start_method("spawn")\n'
    script.path.write_text(script.text.replace(start, spawning))
    assert_same_run(forked, script.torchrun("--offset", 5, ranks=1))


@pytest.mark.parametrize(
    ("options", "training", "evaluating"),
    [
        ({}, 2, 2),
        ({"hooks": [call("toys.hooks.Switch")]}, 6, 2),
        ({"data__persistent_workers": False}, 6, 6),
    ],
)
def test_workers_stay(lab, options, training, evaluating):
    lab.script(EVALUATED, data__workers=2, epochs=3, **options).run(env=TRACED)
    for role, expected in (("train", training), ("val", evaluating)):
        loads = read_trace(lab.folder / "trace", f"load {role}")
        assert len({pid for pid, _ in loads}) == expected
        # Workers that stay begin on one more evaluation, with two batches each.
        loads_ahead = role == "val" and expected == 2
        assert 72 <= len(loads) <= (88 if loads_ahead else 72)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({}, "load train"),
        ({"data__train": call("toys.streams.Whole"), "data__split": "script"}, "read"),
        ({"data__train": call("toys.streams.Parts"), "data__split": "dataset"}, "read"),
    ],
)
def test_the_next_epoch_loads_during_the_evaluation(lab, options, kind):
    script = lab.script(EVALUATED, data__workers=2, **options)
    job = script.start(env=TRACED | {"TRIP": "scored 1 pause"})
    wait_until((lab.folder / "tripped").exists)
    wait_until(lambda: len(read_trace(lab.folder / "trace", kind)) >= 24 + 4)
    lab.write("go", "")
    assert job.wait().status == "finished"


def sampled(monkeypatch, indices, length):
    from runtime.features import samplers

    class Sampler:
        def __len__(self):
            return length

        def __iter__(self):
            return iter(indices)

    monkeypatch.setattr(samplers, "reseed", lambda *_: None)
    return samplers.SampledOrder(Sampler(), seed=0)(0)


def test_a_samplers_order_takes_8_bytes_a_sample(monkeypatch):
    sampled(monkeypatch, [0], 1)
    tracemalloc.start()
    order = sampled(monkeypatch, range(200_000), 200_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 9 * 200_000 and (order == np.arange(200_000)).all()


def test_a_sampler_may_give_any_keys_but_as_many_as_it_says(monkeypatch):
    assert sampled(monkeypatch, ["b", "all"], 2).tolist() == ["b", "all"]
    assert sampled(monkeypatch, torch.tensor([1, 0]), 2).tolist() == [1, 0]
    for indices, shape in (([1], "(1,)"), ([1, 2, 3], "(3,)"), ([[1], [2]], "(2, 1)")):
        with pytest.raises(SystemExit) as raised:
            sampled(monkeypatch, indices, 2)
        assert f"shape {shape}" in str(raised.value)


def test_a_batch_for_a_gpu_is_pinned_and_copied_without_blocking(monkeypatch):
    from parts.base.devices import to_device

    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self + 1)
    monkeypatch.setattr(torch.Tensor, "to", lambda self, _, **how: (self.tolist(), how))
    batch = [torch.zeros(2), torch.zeros(1).expand(2)]  # The second cannot be pinned.
    how = {"non_blocking": True}
    assert to_device(batch, torch.device("cuda")) == [([1, 1], how), ([0, 0], how)]
