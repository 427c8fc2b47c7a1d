from collections import Counter

import pytest
import torch

from lab import VAL, assert_same, call, ref
from toys.faults import read_trace

NOISY = call("toys.data.Points", noisy=True)


def loads(lab, script, ranks=1, work="work"):
    """For each rank, the (index, epoch, random draw) of the samples that it loaded."""
    script.run(ranks=ranks, work=work, env={"TRACE": f"{work}.trace"})
    lines = read_trace(lab.folder / f"{work}.trace", "load 0")
    return [[line[1:] for line in lines if line[0] == rank] for rank in range(ranks)]


def indices(lab, script, ranks=1):
    return [[line[0] for line in own] for own in loads(lab, script, ranks)]


@pytest.mark.both_forms
def test_each_epoch_has_its_own_order_and_the_seed_decides_it(lab):
    (order,) = indices(lab, lab.script())
    assert (
        sorted(order[:22]) == sorted(order[22:]) == list(range(22))
        and order[:22] != order[22:]
    )
    assert loads(lab, lab.script(), work="same") != loads(
        lab, lab.script(seed=1), work="other"
    )


@pytest.mark.both_forms
def test_an_epoch_wraps_round_to_a_multiple_of_the_ranks(lab):
    ranks = indices(lab, lab.script(epochs=1, data__shuffle=False), ranks=3)
    assert [len(own) for own in ranks] == [8, 8, 8]
    assert Counter(index for own in ranks for index in own) == Counter(
        [*range(22), 0, 1]
    )


@pytest.mark.both_forms
def test_drop_last_drops_the_incomplete_global_batch(lab):
    first, second = indices(lab, lab.script(epochs=1, data__drop_last=True), ranks=2)
    assert len(set(first + second)) == len(first + second) == 16
    assert (
        "too few for a batch"
        in lab.script(data__drop_last=True, data__batch_size=23)
        .fail(work="other")
        .output
    )


@pytest.mark.both_forms
def test_random_draws_differ_by_rank_worker_and_epoch_but_not_by_worker_count(lab):
    runs = [
        loads(lab, lab.script(data__train=NOISY, data__workers=n), 2, f"work{n}")
        for n in (0, 2)
    ]
    draws = [sorted(line[2] for own in run for line in own) for run in runs]
    assert draws[0] == draws[1] and len(set(draws[0])) == 44


@pytest.mark.both_forms
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_batch_stays_in_one_group(lab, ranks):
    script = lab.script(
        data__train=call("toys.data.Points", size=10),
        data__batch_size=2,
        data__group_by=ref("toys.data.thirds"),
        epochs=1,
    )
    orders = indices(lab, script, ranks)
    assert all(
        (a % 3 == 0) == (b % 3 == 0)
        for own in orders
        for a, b in zip(own[::2], own[1::2], strict=True)
    )
    seen = [index for own in orders for index in own]
    assert set(seen) == set(range(10)) and len(seen) == {1: 10, 2: 12}[ranks]


@pytest.mark.both_forms
def test_the_users_sampler_and_collate(lab):
    script = lab.script(data__sampler=call("toys.data.Backwards", stride=3), epochs=1)
    assert indices(lab, script, ranks=2) == [[21, 18, 15, 12], [9, 6, 3, 0]]
    doubled = lab.script(data__collate=ref("toys.data.doubled_collate")).run(
        work="doubled"
    )
    assert doubled.column("loss") != lab.script().run(work="plain").column("loss")


def test_a_sampler_that_splits_by_itself_is_refused(lab):
    script = lab.script(data__sampler=call("torch.utils.data.DistributedSampler"))
    assert "must give the whole epoch" in script.fail(ranks=2).output


@pytest.mark.both_forms
def test_a_list_of_datasets_is_concatenated(lab):
    parts = [call("toys.data.Points", size=size) for size in (3, 5)]
    assert indices(
        lab, lab.script(data__train=parts, data__shuffle=False, epochs=1)
    ) == [[0, 1, 2, 0, 1, 2, 3, 4]]


def test_an_iters_run_goes_round_the_data(lab):
    result = lab.script(epochs=None, iters=20, log="5 iters").run()
    assert [(r["epoch"], r["iter"], r["step"]) for r in result.records()] == [
        (1, 5, 5),
        (2, 10, 10),
        (3, 15, 15),
        (4, 20, 20),
    ]
    assert set(result.checkpoints) == {
        "latest.pth",
        *(f"iter_{n}.pth" for n in range(2, 21, 2)),
    }


def test_ranks_share_out_an_iterable_dataset(lab):
    common = {"epochs": None, "iters": 9, "data__train": call("toys.data.Stream")}
    common["data__split"] = "script"
    one = lab.script(**common, data__batch_size=8).run()
    assert_same(
        one.weights,
        lab.script(**common, data__workers=2).run(ranks=2, work="two").weights,
        1e-3,
    )


@pytest.mark.parametrize("persistent", [True, False])
def test_workers_are_told_the_epoch(lab, persistent):
    script = lab.script(
        model=call("toys.models.Aging"),
        hooks=["set_epoch"],
        data__workers=2,
        data__persistent_workers=persistent,
        epochs=3,
    )
    assert [line[1] for line in loads(lab, script)[0]] == [0] * 22 + [1] * 22 + [2] * 22
    assert read_trace(lab.folder / "work.trace", "model epoch") == [[0], [1], [2]]


@pytest.mark.both_forms
def test_workers_see_what_a_hook_does_to_the_dataset(lab):
    script = lab.script(hooks=[call("toys.hooks.Switch")], data__workers=1)
    assert [line[1] for line in loads(lab, script)[0]] == [0] * 22 + [10] * 22


@pytest.mark.both_forms
@pytest.mark.parametrize(
    ("workflow", "steps"),
    [
        ([["val", 1], ["train", 2]], [0, 12]),
        ([["train", 1], ["val", 1], ["train", 2], ["val", 1]], [6, 18, 24]),
    ],
)
def test_workflow_phases(lab, workflow, steps):
    assert (
        lab.script(workflow=workflow, data__val=VAL, epochs=4)
        .run()
        .column("step", "val")
        == steps
    )


@pytest.mark.both_forms
def test_a_val_phase_and_an_evaluation_share_a_line(lab):
    result = lab.script(
        workflow=[["train", 2], ["val", 1]], data__val=VAL, eval="accuracy"
    ).run(ranks=2)
    assert [("loss" in r, "top1" in r) for r in result.records("val")] == [
        (False, True),
        (True, True),
    ]


def test_batches_may_be_any_nesting():
    from collections import namedtuple

    from parts.base.devices import to_device

    pair, tensor = namedtuple("Pair", "left right"), torch.zeros(1)
    moved = to_device(
        {"a": [pair(tensor, "text"), (tensor, None)], "b": 3}, torch.device("meta")
    )
    assert moved["a"][0].left.is_meta and moved["a"][1][0].is_meta
    assert (moved["a"][0].right, type(moved["a"][1]), moved["b"]) == ("text", tuple, 3)


def test_ranks_with_unequal_data_are_refused_before_they_can_hang(lab):
    result = lab.script(data__train=call("toys.data.own_shard")).fail(ranks=2)
    assert "differ in length: [8, 12]" in result.output
