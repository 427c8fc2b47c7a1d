"""`sweep`, `results` and `diff` tell runs of other code or settings apart."""

import sys

import pytest

import specgen
from lab import VAL, call, environment, wait_until
from specgen.review.summaries import as_text

pytestmark = pytest.mark.both_forms
SCORED = {"data__val": VAL, "eval": "loss"}
MODEL = "from toys.models import Net\n\nSCALE = 1\n"


def train(lab, work, *flags, **changes):
    """Each version of the spec is rendered to the same place."""
    script = lab.script(**SCORED | changes)
    home = lab.folder / "generated/exp"
    for name in ("train.py", "manifest.json"):
        lab.write(home / name, script.path.with_name(name).read_bytes())
    script.path = home / "train.py"
    return script.run(*flags, work=f"runs/{work}")


def column_values(table):
    return [list(row.values.values()) for row in table.rows]


def test_runs_of_two_versions_of_a_spec_get_rows_that_say_so(lab):
    train(lab, "short", epochs=1)
    train(lab, "short too", "--seed", 1, epochs=1, log="3 iters")
    train(lab, "long", "--seed", 2, epochs=3)
    table = specgen.results(lab.folder / "runs")
    assert table.columns == ["epochs"] and column_values(table) == [[1], [3]]
    assert [row.n for row in table.rows] == [2, 1]


def test_a_setting_that_follows_a_var_gets_no_column_of_its_own(lab):
    tuned = {"vars": {"rate": 0.1}, "optimizer__lr": "${rate}"}
    train(lab, "first", **tuned)
    train(lab, "second", "--rate", 0.2, **tuned, log="3 iters")
    assert specgen.results(lab.folder / "runs").columns == ["rate"]


def test_runs_of_other_code_are_not_averaged(lab):
    for seed, text in enumerate([MODEL, f"# A remark.\n{MODEL}", f"{MODEL}MORE = 1\n"]):
        lab.write("mine.py", text)
        train(lab, seed, "--seed", seed, model=call("mine.Net"))
    table = specgen.results(lab.folder / "runs")
    assert table.columns == ["mine.py"]
    assert sorted(row.seeds for row in table.rows) == [[0, 1], [2]]


def test_diff_shows_the_flags_the_settings_and_the_code_of_two_runs(lab):
    first = train(lab, "first", epochs=1)
    second = train(lab, "second", "--seed", 3, epochs=2)
    comparison = specgen.diff(first.folder, second.folder)
    (change,) = comparison.experiments
    found = {each.key: (each.before, each.after) for each in change.settings}
    assert found == {"--seed": ("0", "3"), "epochs": ("1", "2")}
    assert "+EPOCHS = 2" in as_text(comparison)
    assert not specgen.diff(first.folder, first.folder).experiments[0].differs
    with pytest.raises(specgen.SpecError, match="only one of"):
        specgen.diff(first.folder, lab.folder / "exp.yaml")


@pytest.fixture
def sweep(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    for name, value in environment(CUDA_VISIBLE_DEVICES="").items():
        monkeypatch.setenv(name, value)
    lab.write("mine.py", MODEL)

    def run(changes=None, **options):
        spec = {"model": call("mine.Net"), "script": lab.form, "work_dir": "work"}
        path = lab.spec(**spec | (changes or {}))
        (report,) = specgen.sweep(path, python=sys.executable, **options)
        return report

    return run


@pytest.mark.slow
def test_a_sweep_counts_no_run_of_other_code_or_settings_as_done(lab, sweep):
    assert sweep().state == "finished"
    lab.write("mine.py", f"# A remark.\n{MODEL}")
    assert sweep().state == "finished"
    assert sweep().seconds is None  # It has started no Python.
    longer = sweep({"epochs": 3})
    assert longer.state == "failed" and "The experiment has changed" in longer.remark
    lab.write("mine.py", f"{MODEL}MORE = 1\n")
    edited = sweep()
    assert edited.state == "failed" and "mine.py" in edited.remark
    assert specgen.results("work").left_out[0].reason == "has no scores"  # but finished
    assert sweep(fresh=True).state == "finished"
    assert len(list(lab.folder.glob("work/replaced_*/latest.pth"))) == 1


@pytest.mark.slow
def test_a_sweep_waits_for_a_run_that_was_launched_by_hand(lab, sweep):
    job = lab.script(model=call("mine.Net")).start(env={"TRIP": "step 3 pause"})
    wait_until((lab.folder / "tripped").exists)
    states = []

    def note(report):
        states.append(report.state)
        lab.write("go", "")

    assert sweep(on_change=note).state == "finished"
    assert states[0] == "waiting" and job.wait().codes == [0]


def test_a_test_of_another_runs_checkpoint_is_not_credited_to_this_one(lab):
    train(lab, "first")
    train(lab, "second", "--seed", 3)
    train(lab, "first", "--test", "runs/second/latest.pth")
    (row,) = specgen.results(lab.folder / "runs/first", evaluation="test").rows
    assert row.seeds == [3]
