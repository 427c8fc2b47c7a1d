"""Training on streams and scoring them."""

import json
from collections import Counter

import pytest

from lab import BASE, assert_same_run, call, changed, ref
from toys.faults import read_trace
from toys.streams import write_shards

slow = pytest.mark.slow

WITNESSED = changed(
    BASE,
    {"model": call("toys.streams.Witness"), "log": "1 iter", "optimizer__lr": 0.01},
)
ITERS = {"epochs": None, "iters": 16}
PARTS = {"data__split": "dataset", "data__workers": 2}
ROWS = {"select": {"inputs": "points", "targets": "label"}}
SHARDS = [9, 5, 14, 7, 6, 11, 3, 8]


def stream(name, **options):
    return call(f"toys.streams.{name}", **options)


def seen(lab, rank=None, kind="step", trace="trace"):
    lines = read_trace(lab.folder / trace, kind)
    return [number for line in lines if rank in (None, line[0]) for number in line[1]]


def resumed(script, *stops, ranks=1):
    """Each stop is a signal or a kill at a step of that start."""
    unbroken = script.run(ranks=ranks, work="unbroken", env={"TRACE": "trace"})
    for stop in stops:
        script.start(ranks=ranks, env={"TRIP": f"step {stop}"}).wait()
    result = script.run(ranks=ranks)
    assert "Resumed" in result.output and "not exact" not in result.output
    assert_same_run(unbroken, result)
    return result


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (1, 3), (2, 2)])
def test_each_sample_comes_once_in_a_pass_and_every_worker_reads(lab, ranks, workers):
    options = ITERS | PARTS | {"data__workers": workers}
    script = lab.script(WITNESSED, **options, data__train=stream("Parts", noisy=True))
    script.run(ranks=ranks, env={"TRACE": "trace"})
    parts = [[n for n in range(23) if n // 5 % ranks == rank] for rank in range(ranks)]
    for rank, part in enumerate(parts):
        numbers = seen(lab, rank)
        assert sorted(numbers[: len(part)]) == part
        assert sorted(numbers[len(part) :][: len(part)]) == part
    readers = {pid for pid, _ in read_trace(lab.folder / "trace", "read")}
    assert len(readers) == ranks * max(workers, 1)
    draws = [x for line in read_trace(lab.folder / "trace", "step") for x in line[2]]
    assert len(set(draws)) == len(draws)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("name", "ranks", "workers"),
    [
        ("Parts", 2, 2),
        ("Stateful", 1, 3),
        pytest.param("Stateful", 2, 0, marks=slow),
        pytest.param("Forgetful", 1, 2, marks=slow),
    ],
)
def test_parts_resume_exactly(lab, name, ranks, workers):
    options = ITERS | PARTS | {"data__workers": workers, "checkpoint": "1 iter"}
    script = lab.script(WITNESSED, **options, data__train=stream(name, noisy=True))
    resumed(script, "2 SIGKILL", "3 SIGTERM", "2 SIGKILL", "5 SIGKILL", ranks=ranks)


@slow
@pytest.mark.parametrize("name", ["Parts", "Stateful"])
def test_parts_resume_at_every_step(lab, name):
    options = ITERS | PARTS | {"data__workers": 3, "iters": 18}
    train = stream(name, size=32, noisy=True)
    resumed(lab.script(WITNESSED, **options, data__train=train), *["1 SIGTERM"] * 17)


def test_a_state_spares_reading_the_pass_again(lab):
    options = ITERS | PARTS | {"data__train": stream("Stateful", size=200)}
    script = lab.script(WITNESSED, **options)
    script.run(env={"TRIP": "step 12 SIGTERM"})
    script.run(env={"TRACE": "trace"})
    assert min(number for _, number in read_trace(lab.folder / "trace", "read")) == 40


def test_workers_that_share_an_epoch_do_not_race_to_set_it(lab):
    script = lab.script(WITNESSED, **ITERS, **PARTS, data__train=stream("SharedEpoch"))
    script.run(env={"TRACE": "trace"})
    epochs = [set(line[2]) for line in read_trace(lab.folder / "trace", "step")]
    assert epochs == [{0}] * 6 + [{1}] * 6 + [{2}] * 4


def test_a_stream_that_does_not_repeat_itself_is_named(lab):
    script = lab.script(WITNESSED, **ITERS, **PARTS, data__train=stream("ByTheClock"))
    script.run(env={"TRIP": "step 2 SIGTERM"})
    assert "the resume is not exact" in script.run().output


def test_another_split_is_refused_or_begins_a_pass(lab):
    options = ITERS | PARTS | {"vars": {"workers": 2}, "data__workers": "${workers}"}
    script = lab.script(WITNESSED, **options, data__train=stream("Stateful"))
    script.run(env={"TRIP": "step 2 SIGTERM"})
    assert "data.split: [1, 2] -> [1, 3]" in script.fail("--workers", 3).output
    assert "data.split: [1, 2] -> [2, 2]" in script.fail(ranks=2).output
    flags = ["--workers", 3, "--resume-from", "work/latest.pth"]
    assert "begins a new pass" in script.run(*flags, env={"TRACE": "trace"}).output
    assert sorted(seen(lab)[:23]) == list(range(23))


def test_a_stream_needs_split_and_ranks_whose_streams_differ_are_told(lab):
    options = ITERS | {"data__train": stream("Parts")}
    failed = lab.script(WITNESSED, **options, data__split=None).fail(ranks=2)
    assert "`data.split`" in failed.output and not failed.checkpoints
    warned = lab.script(WITNESSED, **options, data__split="script").run(ranks=2)
    assert "data.split: dataset" in warned.output


@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (2, 0)])
def test_a_stream_that_does_not_split_itself_is_refused(lab, ranks, workers):
    options = ITERS | PARTS | {"data__workers": workers, "data__train": stream("Whole")}
    assert "its own part" in lab.script(WITNESSED, **options).fail(ranks=ranks).output


def test_a_rank_without_samples_stops_the_run(lab):
    options = ITERS | PARTS | {"data__train": stream("Parts", size=5)}
    output = lab.script(WITNESSED, **options).fail(ranks=2).output
    assert "On rank 1, data.train yields 0 samples" in output


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("split", "name", "size", "repeats"),
    [("script", "Whole", 23, 1), ("dataset", "Parts", 30, 0)],
)
def test_an_epoch_is_a_pass_over_a_stream_with_a_length(
    lab, split, name, size, repeats
):
    options = {"data__split": split, "data__workers": 2, "epochs": 3}
    train = stream(name, size=size, noisy=True)
    script = lab.script(WITNESSED, **options, data__train=train)
    result = resumed(script, "2 SIGTERM", "4 SIGKILL", ranks=2)
    counts = Counter(seen(lab))
    assert counts.keys() == set(range(size)) and min(counts.values()) == 3
    assert counts.total() == 3 * (size + repeats)
    assert "epoch_3.pth" in result.checkpoints and "its length" not in result.output


@pytest.mark.parametrize(("split", "name"), [("script", "Whole"), ("dataset", "Parts")])
def test_drop_last_drops_the_end_of_each_pass(lab, split, name):
    options = {
        "data__split": split,
        "data__drop_last": True,
        "data__train": stream(name),
    }
    lab.script(WITNESSED, **options).run(env={"TRACE": "trace"})
    assert seen(lab) == [*range(20)] * 2


def test_a_missing_or_wrong_length_is_named(lab):
    def script(name, split, **options):
        return lab.script(
            WITNESSED, data__split=split, data__train=stream(name, **options)
        )

    assert "without a length" in script("Lengthless", "script").fail().output
    short = script("Whole", "script", says=30).run(work="short")
    assert "yields 23 samples; its length says 30" in short.output
    whole = script("Parts", "dataset", size=20, says=20).fail(ranks=2, work="whole")
    assert "which is to be this rank's, says 20" in whole.output


def test_a_stream_that_the_spec_does_not_tell_is_named(lab):
    script = lab.script(WITNESSED, data__train=call("toys.data.unnamed"))
    assert "is a stream: say who shares it out" in script.fail().output


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("split", "name", "ranks", "size"),
    [
        ("script", "Whole", 2, 23),
        ("dataset", "Parts", 2, 23),
        pytest.param("dataset", "Parts", 3, 7, marks=slow),
        pytest.param("script", "Whole", 3, 7, marks=slow),
    ],
)
@pytest.mark.parametrize("metrics", [[], [ref("toys.streams.mean_score")]])
def test_each_sample_of_a_stream_is_scored_once(lab, split, name, ranks, size, metrics):
    def script(val):
        kinds = {"eval": {"type": ["loss", "accuracy", *metrics]}, "data__val": val}
        return lab.script(WITNESSED, **kinds, data__split=split, data__workers=2)

    streamed = script(stream(name, size=size))
    result = streamed.run(ranks=ranks)
    streamed.run("--test", "work/latest.pth", ranks=ranks)
    tested = json.loads((result.folder / "test/tested.json").read_text())
    found = json.loads((result.folder / "test/predictions.json").read_text())
    listed = script(call("toys.data.listed", size=size)).run(
        "--test", "work/latest.pth", work="listed"
    )
    assert result.metrics == result.test_metrics == pytest.approx(listed.test_metrics)
    expected = json.loads((listed.folder / "test/predictions.json").read_text())
    assert [entry["index"] for entry in found] == list(range(tested["samples"]))
    scores = [sorted(e["scores"][0] for e in entries) for entries in (found, expected)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)


def test_a_signal_in_a_streams_evaluation_loses_nothing(lab):
    options = PARTS | {"data__val": stream("Parts"), "eval": "accuracy"}
    script = lab.script(WITNESSED, **options)
    assert script.run(ranks=2, env={"TRIP": "scored 2 SIGTERM 1"}).status == "stopped"
    assert_same_run(script.run(ranks=2, work="unbroken"), script.run(ranks=2))
    script.run("--smoke")


@pytest.mark.parametrize(("split", "name"), [(None, "Parts"), ("dataset", "Whole")])
def test_held_out_streams_that_are_split_otherwise_are_refused(lab, split, name):
    options = {"data__split": split, "data__val": stream(name), "eval": "accuracy"}
    assert "data.split" in lab.script(WITNESSED, **options).fail(ranks=2).output


def test_val_phases_take_a_stream_by_the_epoch_only(lab):
    options = {"data__val": stream("Whole"), "workflow": [["train", 1], ["val", 1]]}
    options["data__split"] = "script"
    lab.script(WITNESSED, **options).run(ranks=2, env={"TRACE": "trace"})
    assert sorted(seen(lab, kind="scored")) == sorted([*range(23)] * 2)
    script = lab.script(WITNESSED, **options, **ITERS)
    assert "take no stream" in script.fail(work="iters").output


@slow
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("library", ["archives", "tables"])
def test_webdataset_and_hugging_face_on_two_ranks(lab, library, shuffled):
    write_shards(lab.folder / "shards", SHARDS)
    options = PARTS | ITERS | {"iters": 30, "checkpoint": "3 iters"}
    options |= {
        "data__val": stream(library),
        "eval": {"type": "accuracy", "every": "30 iters"},
    }
    options |= ROWS if library == "tables" else {}
    script = lab.script(
        WITNESSED, **options, data__train=stream(library, shuffled=shuffled)
    )
    resumed(script, "5 SIGKILL", "12 SIGTERM", "8 SIGKILL", ranks=2)
    everything = list(range(sum(SHARDS)))
    assert sorted(seen(lab, kind="scored")) == everything
    first, second = seen(lab, 0), seen(lab, 1)
    # Some cut of each rank's samples is its first pass, and the two make up the whole.
    passes = (first[:cut] + second[: len(everything) - cut] for cut in everything)
    assert everything in map(sorted, passes)


@slow
def test_the_script_splits_a_shuffled_stream_of_hugging_face(lab):
    write_shards(lab.folder / "shards", SHARDS)
    train = stream("tables", shuffled=True, by_rank=False)
    script = lab.script(
        WITNESSED, **ITERS, **ROWS, data__train=train, data__split="script"
    )
    resumed(script, "3 SIGTERM", "7 SIGKILL", ranks=2)
    assert set(seen(lab)) == set(range(sum(SHARDS)))


@pytest.mark.parametrize("split", ["script", "dataset"])
def test_a_streams_own_generator_is_reseeded(lab, split):
    options = ITERS | {"data__split": split, "data__reseed": ref("toys.streams.reseed")}
    script = lab.script(WITNESSED, **options, data__train=stream("OwnGenerator"))
    resumed(script, "9 SIGTERM")
    draws = [x for line in read_trace(lab.folder / "trace", "step") for x in line[2]]
    assert len(set(draws)) == len(draws)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "size"), [("whole", 4), ("interleaved", 8)])
def test_a_wrapped_stream_of_hugging_face_resumes_exactly(lab, kind, size):
    data = {"train": call("toys.pitfalls.hub_stream", kind=kind), "batch_size": size}
    script = lab.script(data=data | {"split": "script"}, epochs=None, iters=14)
    script.run(env={"TRIP": "step 3 SIGTERM"})
    assert_same_run(script.run(), script.run(work="unbroken"))


@pytest.mark.slow
def test_ranks_that_shuffle_their_shards_differently_are_stopped(lab):
    data = {"train": call("toys.pitfalls.hub_stream", kind="unseeded"), "batch_size": 4}
    script = lab.script(data=data | {"split": "dataset"}, epochs=None, iters=3)
    assert "one `seed`" in script.fail(ranks=2).output
