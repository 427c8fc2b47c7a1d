"""A run goes on, or counts as finished, only while it is the same experiment."""

import json
import shutil

import pytest

from lab import VAL, Script, assert_same_result, call

pytestmark = pytest.mark.both_forms
KILL = {"TRIP": "step 8 SIGKILL"}
MODEL = """from toys.models import Net


class Mine(Net):
    def forward(self, inputs):
        import late

        return late.SCALE * super().forward(inputs)
"""
OWN = {"model": call("mine.Mine")}


@pytest.fixture
def own_code(lab):
    lab.write("mine.py", MODEL)
    lab.write("late.py", "SCALE = 1.0\n")


def assert_refused(result, shown):
    assert "The experiment has changed" in result.output and shown in result.output
    for way_on in ("--work-dir", "--fresh", "--resume-from"):
        assert way_on in result.output


@pytest.mark.parametrize(
    ("name", "text"),
    [("mine.py", MODEL.replace("* super", "+ super")), ("late.py", "SCALE = 2.0\n")],
    ids=["imported at the start", "imported in a step"],
)
def test_an_edited_module_stops_a_run_and_a_finished_one(lab, own_code, name, text):
    script = lab.script(**OWN)
    script.fail(env=KILL)
    script.run(work="finished")
    lab.write(name, text)
    for work in ("work", "finished"):
        assert_refused(script.fail(work=work), name)
    assert name in script.run("--resume-from", "work/latest.pth").output
    assert "changed" not in script.run().output


def test_a_module_is_watched_though_a_later_start_never_imports_it(lab, own_code):
    script = lab.script(**OWN)
    script.run()
    script.run()
    lab.write("late.py", "SCALE = 2.0\n")
    assert_refused(script.fail(), "late.py")


def test_watch_code_false_leaves_the_modules_out(lab, own_code):
    script = lab.script(**OWN, resume={"watch_code": False})
    script.fail(env=KILL)
    lab.write("late.py", "SCALE = 2.0\n")
    assert script.run().status == "finished"


def test_comments_workers_logging_and_a_move_are_never_refused(lab, own_code):
    unbroken = lab.script(**OWN).run(work="unbroken")
    lab.script(**OWN).fail(env=KILL)
    lab.write("mine.py", f'"""Documented."""\n\n# A remark.\n{MODEL}\n\n')
    script = lab.script(**OWN, data__workers=1, log="3 iters")
    script.path.write_text(script.text.replace("def train(", "# Mine.\ndef train("))
    old = lab.folder
    lab.folder = shutil.copytree(old, old.with_name(f"{old.name}_moved"), symlinks=True)
    moved = Script(lab.folder / script.path.relative_to(old), lab)
    assert_same_result(moved.run(), unbroken)


def test_a_hand_edit_of_the_loop_is_shown(lab):
    script = lab.script()
    script.run()
    script.path.write_text(script.text.replace("optimizer.zero_grad()", "pass"))
    assert_refused(script.fail(), "optimizer.zero_grad()")


@pytest.mark.parametrize(
    "change", [{"bf16": True}, {"hooks": ["ema"]}, {"eval": "loss"}], ids=str
)
def test_a_feature_counts_when_it_comes_and_when_it_goes(lab, change):
    usual = {"data__val": VAL, "eval": "accuracy"}
    scripts = [lab.script(**usual), lab.script(**usual | change)]
    scripts[0].run(work="without")
    scripts[1].run(work="with")
    assert_refused(scripts[1].fail(work="without"), "")
    assert_refused(scripts[0].fail(work="with"), "")


def test_fresh_keeps_the_old_run_and_a_requeue_keeps_the_new_one(lab):
    old = lab.script().run().weights
    script = lab.script(optimizer__lr=0.05)
    script.fail("--fresh", env=KILL)
    requeued = script.run("--fresh", env={"SLURM_RESTART_COUNT": 1})
    (aside,) = requeued.folder.glob("replaced_*")
    kept = requeued.checkpoint(f"{aside.name}/latest.pth")["state_dict"]
    assert all(kept[name].equal(old[name]) for name in old)
    assert_same_result(requeued, script.run(work="unbroken"))


def test_the_best_starts_afresh_only_where_the_score_is_another(lab):
    spec = {
        "data__val": VAL,
        "eval": {"type": "loss", "save_best": "loss", "rule": "greater"},
    }
    accept = ("--resume-from", "work/latest.pth")

    def best_epoch(*flags, **changes):
        result = lab.script(**spec | changes).run(*flags)
        return result.checkpoint("best.pth")["meta"]["epoch"]

    assert best_epoch() == 1  # The loss falls.
    assert best_epoch(*accept, epochs=3) == 1
    assert best_epoch(*accept, epochs=4, data__val=VAL | {"seed": 2}) == 4


def test_a_test_builds_as_its_run_did_unless_it_is_told_otherwise(lab):
    val = VAL | {"seed": "${fold}"}
    script = lab.script(vars={"fold": 1}, data__val=val, eval="loss")
    trained = script.run("--fold", 2, "--seed", 5)
    tested = script.run("--test", "work/latest.pth")
    assert tested.test_metrics == trained.metrics and "'fold': 2" in tested.output
    told = script.run("--test", "work/latest.pth", "--fold", 1)
    assert told.test_metrics != trained.metrics


def test_only_checksums_of_the_modules_are_stored(lab, own_code):
    result = lab.script(**OWN).run()
    checkpoint = result.checkpoint()
    modules = checkpoint.get("run", checkpoint)["modules"]
    assert sorted(modules) == ["late.py", "mine.py"]
    assert "SCALE" not in json.dumps(modules)


def test_a_change_cannot_be_accepted_where_nothing_is_left_to_train(lab, own_code):
    script = lab.script(**OWN)
    script.run()
    lab.write("late.py", "SCALE = 2.0\n")
    assert (
        "nothing left to train"
        in script.fail("--resume-from", "work/latest.pth").output
    )
    assert_refused(script.fail(), "late.py")


def test_a_test_names_the_modules_that_have_changed(lab, own_code):
    script = lab.script(**OWN, data__val=VAL, eval="loss")
    script.run()
    assert "WARNING" not in script.run("--test", "work/latest.pth").output
    lab.write("late.py", "SCALE = 2.0\n")
    assert "['late.py'] have changed" in script.run("--test", "work/latest.pth").output


def test_a_module_that_only_workers_import_is_watched(lab):
    lines = [
        "from toys.data import Points",
        "class Mine(Points):",
        "  def __getitem__(self, i):",
    ]
    lines += ["    import late", "    return super().__getitem__(i + late.SHIFT)"]
    lab.write("mine.py", "\n".join(lines))
    lab.write("late.py", "SHIFT = 0\n")
    script = lab.script(data__train=call("mine.Mine"), data__workers=1)
    script.run()
    lab.write("late.py", "SHIFT = -1\n")
    assert_refused(script.fail(), "late.py")


def test_a_flag_that_was_added_by_hand_counts(lab):
    script = lab.script()
    script.path.write_text(
        script.text.replace('    add("--smoke"', '    add("--own")\n    add("--smoke"')
    )
    script.run("--own", "first")
    assert_refused(script.fail("--own", "second"), "second")


def test_fresh_leaves_the_users_own_files(lab):
    own = [
        lab.write(f"work/{name}", "mine")
        for name in ("test/a.png", "start.pth", "a.log")
    ]
    lab.script().run()
    lab.script().run("--fresh")
    assert all(path.exists() for path in own)
