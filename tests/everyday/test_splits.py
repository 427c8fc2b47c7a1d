"""`holdout`, `data.balance`, `data.val_sets` and `results --over`."""

import json
import random
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset

import specgen
from lab import BASE, VAL, assert_same, call, changed, ref
from parts.datasets.holdout import Holdout, groups_in_column, groups_in_file_names
from parts.datasets.strata import BalancedOrder
from task_specs import binary
from toys.faults import read_trace
from toys.tasks import Patients

FOLDS = {"type": "holdout", "folds": 3, "fold": "${fold}", "group": "patient"}
CROSS = changed(
    BASE,
    {
        "vars": {"fold": 0},
        "data__train": call("toys.tasks.Patients", listing=None, noise=0.5),
        "data__val": FOLDS | {"with": {"noise": 0.0}},
        "eval": ["accuracy", "loss"],
    },
)


class Labelled(list):
    def __init__(self, targets, groups=None):
        super().__init__(range(len(targets)))
        self.targets, self.groups = targets, groups


def held_out(build, **options):
    holdout = Holdout(build, **options)
    train, val = holdout.training_part(), holdout.validation_part()
    assert sorted(train.indices + val.indices) == list(range(len(holdout.whole)))
    return val.indices


@pytest.mark.parametrize("seed", range(20))
def test_each_class_is_shared_out_to_within_one_sample(seed):
    draw = random.Random(seed)
    targets = draw.choices("abcd", [20, 5, 2, 1], k=draw.randint(20, 200))
    build, folds = partial(Labelled, targets), draw.randint(2, 7)
    parts = [held_out(build, folds=folds, fold=n, seed=seed) for n in range(folds)]
    assert sorted(sum(parts, [])) == list(range(len(targets)))  # noqa: RUF017
    fraction = draw.uniform(0.1, 0.9)
    shares = [(part, 1 / folds) for part in parts]
    for part, share in [*shares, (held_out(build, fraction=fraction), fraction)]:
        assert abs(len(part) - share * len(targets)) < 1
        found = Counter(targets[index] for index in part)
        assert all(abs(found[k] - share * n) < 1 for k, n in Counter(targets).items())


@pytest.mark.parametrize("seed", range(10))
def test_groups_stay_whole_and_folds_are_as_even_as_scikit_learns(seed):
    from sklearn.model_selection import StratifiedGroupKFold

    draw = np.random.RandomState(seed)
    groups = draw.randint(0, 60, 600)
    targets = (draw.rand(600) < groups % 3 / 4).astype(int)
    options = {"folds": 5, "group": partial(groups_in_column, "groups"), "seed": seed}
    build = partial(Labelled, targets, groups)
    parts = [held_out(build, fold=fold, **options) for fold in range(5)]
    assert sum(len(set(groups[part])) for part in parts) == len(set(groups))
    theirs = [
        part for _, part in StratifiedGroupKFold(5).split(groups, targets, groups)
    ]

    def unevenness(folds):
        counts = np.array([np.bincount(targets[part]) for part in folds])
        return abs(counts / counts.sum(0) - 0.2).max()

    assert unevenness(parts) < unevenness(theirs) + 0.02


def test_tags_and_measures_are_stratified_too():
    tags = np.zeros((100, 2))
    tags[:, 0], tags[:10, 1] = 1, 1
    assert tags[held_out(partial(Labelled, tags), fraction=0.2), 1].sum() == 2
    part = held_out(partial(Labelled, np.arange(100) + 0.5), fraction=0.2)
    assert Counter(index // 10 for index in part) == dict.fromkeys(range(10), 2)


@pytest.mark.parametrize(
    "group",
    [
        None,
        partial(groups_in_column, "patient"),
        partial(groups_in_file_names, r"(p\d+)_"),
    ],
)
def test_the_split_follows_its_seed_and_not_the_listing(group):
    def files(listing, seed):
        holdout = Holdout(partial(Patients, 90, listing), 0.3, seed=seed, group=group)
        return [holdout.whole.files[i] for i in holdout.validation_part().indices]

    assert files(1, 0) == files(2, 0) != files(1, 1)


def test_a_file_that_is_listed_twice_stays_on_one_side():
    holdout = Holdout(lambda: ConcatDataset([Patients(), Patients(listing=1)]), 0.3)
    train, val = (
        {part.dataset.files[i] for part in whole.datasets for i in part.indices}
        for whole in (holdout.training_part(), holdout.validation_part())
    )
    assert len(val) == 9 and not train & val


def test_what_cannot_be_split_is_named():
    with pytest.raises(SystemExit, match="same samples"):
        Holdout(Patients, 0.3).validation_part(size=33)
    with pytest.raises(SystemExit, match="too few"):
        Holdout(partial(Patients, 3), 0.3, group=partial(groups_in_column, "patient"))
    with pytest.raises(SystemExit, match="no column or attribute 'ward'"):
        Holdout(Patients, 0.3, group=partial(groups_in_column, "ward"))
    with pytest.raises(SystemExit, match="finds nothing in scans/"):
        Holdout(Patients, 0.3, group=partial(groups_in_file_names, "scans"))


@pytest.mark.parametrize(("strength", "rare"), [(True, 50), (0.5, 25), (0, 10)])
def test_balance_draws_each_class_its_share(strength, rare):
    order = BalancedOrder(Labelled([1] * 10 + [0] * 90), strength, seed=3)
    epochs = [order(epoch) for epoch in range(30)]
    for drawn in epochs:
        counts = np.bincount(drawn, minlength=100)
        assert (len(drawn), counts[:10].sum()) == (100, rare)
        assert np.ptp(counts[:10]) <= 1 and np.ptp(counts[10:]) <= 1
    assert len(set(np.concatenate(epochs))) == 100
    assert (order(4) == epochs[4]).all()


def samples_by_noise(lab, script, *flags, **options):
    trace = lab.new_file("trace")
    result = script.run(*flags, env={"TRACE": trace}, **options)
    seen = {0.0: set(), 0.5: set()}
    for number, noise in read_trace(trace, "sample"):
        seen[noise].add(number)
    return result, seen[0.5], seen[0.0]


@pytest.mark.both_forms
def test_a_fold_is_the_same_for_any_seed_and_ranks_and_in_a_test(lab):
    script = lab.script(CROSS)
    result, trained, scored = samples_by_noise(lab, script, "--fold", 1)
    assert trained == set(range(30)) - scored and len(scored) in (9, 12)
    flags = ("--fold", 1, "--seed", 5)
    assert samples_by_noise(lab, script, *flags, ranks=2, work="b")[1:] == (
        trained,
        scored,
    )
    tested, *seen = samples_by_noise(lab, script, "--test", "work/latest.pth")
    assert seen == [set(), scored]
    assert tested.test_metrics == result.metrics
    assert "have no 3" in script.fail("--fold", 3, work="c").output


@pytest.mark.both_forms
def test_augmented_validation_stops_the_run(lab):
    output = lab.script(CROSS, data__val__with=None).fail().output
    assert "data.val are augmented" in output and "`data.val.with`" in output


def test_reseed_gets_the_users_own_dataset(lab):
    lab.write(
        "own.py", "def reseed(dataset, seed):\n    assert len(dataset.files) == 30\n"
    )
    assert lab.script(CROSS, data__reseed=ref("own.reseed")).run().status == "finished"


@pytest.mark.both_forms
def test_further_sets_are_scored_watched_and_part_of_the_experiment(lab):
    far = call("toys.data.Points", size=9, seed=2)
    spec = changed(
        BASE, {"data__val": VAL, "data__val_sets": {"far": far}, "epochs": 9}
    )
    spec |= {"eval": {"type": ["accuracy", "loss"], "save_best": "far.loss"}}
    spec |= {"hooks": [{"type": "early_stopping", "metric": "far.top1", "patience": 1}]}
    script = lab.script(spec)
    result = script.run(ranks=2)
    scores, losses = (result.column(f"far.{name}", "val") for name in ("top1", "loss"))
    assert len(scores) < 9 and scores[-1] <= max(scores[:-1])
    assert result.checkpoint("best.pth")["meta"]["epoch"] == 1 + np.argmin(losses)
    tested = script.run("--test", "work/latest.pth").test_metrics
    assert_same(tested, result.metrics, 1e-6)
    alone = lab.script(data__val=far, eval=["accuracy", "loss"])
    direct = alone.run("--test", "work/latest.pth", work="alone").test_metrics
    assert direct == {name: tested[f"far.{name}"] for name in direct}
    assert "val_sets" in lab.script(spec, data__val_sets__far__size=8).fail().output


def test_each_further_set_has_a_folder_for_its_files(lab):
    spec = changed(binary(lab), {"model__outputs": 2, "eval": "confusion"})
    folder = lab.script(spec).run().folder
    files = [folder / "confusion.csv", folder / "val_sets/other/confusion.csv"]
    totals = [np.genfromtxt(f, delimiter=",")[1:, 1:].sum() for f in files]
    assert totals == [8, 9]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__val__fraction": 0.2}, "exclude each other"),
        ({"data__val__folds": None}, "needs `fraction`"),
        ({"vars__fold": 3}, "must be below 3"),
        ({"sweep": {"fold": [1, 2, 3]}}, "must be below 3"),
        ({"data__val__group": {"pattern": "("}}, "no regular expression"),
        (
            {"data__test": {"type": "holdout", "fraction": 0.1}},
            "can only be `data.val`",
        ),
        ({"data__val__with": call("a.B")}, "name the argument"),
        ({"data__balance": True, "data__sampler": call("a.B")}, "exclude each other"),
        ({"data__balance": 2}, "from 0 to 1"),
        ({"data__val_sets": {"a.b": VAL}}, "cannot be the name"),
        ({"data__val_sets": {"errors": VAL}}, "taken for a metric"),
        (
            {
                "data__val_sets": {"a": VAL},
                "eval": {"type": "loss", "save_best": "b.loss"},
            },
            "no metric",
        ),
    ],
)
def test_a_mistake_is_named(lab, changes, message):
    assert message in lab.error(CROSS, **changes)


@pytest.mark.slow
@pytest.mark.parametrize("script", ["plain", "full"])
def test_a_sweep_of_folds_ends_in_one_row(project, monkeypatch, script):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    spec = CROSS | {"script": script, "sweep": {"fold": [0, 1, 2]}}
    project.write("cross.yaml", json.dumps(spec))
    project.run("sweep", "cross.yaml", "--python", sys.executable)
    files = Path("work_dirs").rglob("metrics.json")
    losses = [json.loads(path.read_text())["loss"] for path in files]
    table = specgen.results("work_dirs", over=["fold"])
    (row,) = table.rows
    assert (row.n, table.warnings) == (3, [])
    score = row.scores["loss"]
    assert (score.mean, score.std) == pytest.approx((mean(losses), stdev(losses)))
    assert "differ in fold" in project.run("results", "work_dirs", "--over", "fold").out
    assert (
        "`fold`" in project.run("results", "work_dirs", "--over", "folds", code=1).err
    )


@pytest.mark.parametrize(
    "group",
    [
        partial(groups_in_column, "groups"),
        lambda joined: [(n, "left") for part in joined.datasets for n in part.groups],
    ],
)
def test_ids_that_are_tensors_are_compared_by_value(group):
    part = Labelled([0] * 40, torch.arange(40) // 4)
    holdout = Holdout(lambda: ConcatDataset([part, part]), 0.3, group=group)
    train, val = (
        {index // 4 for part in whole.datasets for index in part.indices}
        for whole in (holdout.training_part(), holdout.validation_part())
    )
    assert len(val) == 3 and not train & val


@pytest.mark.parametrize(
    "keep",
    [
        list,
        np.array,
        lambda names: [{"label": 0, "id": name} for name in names],
        lambda names: pytest.importorskip("pandas").DataFrame({"id": names}),
    ],
)
def test_no_kind_of_listing_moves_the_split(keep):
    def chosen(names):
        build = partial(Labelled, [0] * 20, keep(names))
        return {names[index] for index in held_out(build, fraction=0.2)}

    names = [f"scan{number}" for number in range(20)]
    assert chosen(names) == chosen(names[::-1])


@pytest.mark.parametrize("fraction", [0.1, 0.2, 0.3])
@pytest.mark.parametrize(("groups", "classes"), [(6, 2), (20, 10), (30, 10), (90, 30)])
def test_groups_of_one_class_each_give_the_fraction(groups, classes, fraction):
    ids = np.repeat(np.arange(groups), 10)
    build = partial(Labelled, ids % classes, ids)
    part = held_out(build, fraction=fraction, group=partial(groups_in_column, "groups"))
    assert abs(len(part) / 10 - fraction * groups) <= max(1, fraction * groups / 4)
