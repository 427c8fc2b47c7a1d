"""What a hook gets beyond mmcv's runner, and `--overfit`."""

import re

import numpy as np
import pytest
import torch
from PIL import Image

from lab import ROOT, VAL, assert_same, call
from parts.training.hook_records import HookRecords, logged_image
from task_specs import TASKS
from toys.faults import read_trace

HOOKS = """
import torch

class Watcher:
    updates = 0

    def before_run(self, runner):
        runner.log(opening=1)

    def after_update(self, runner):
        self.updates += 1
        runner.log(updates=torch.tensor(self.updates))

    def after_train_epoch(self, runner):
        with runner.averaged():
            runner.model.eval()
            torch.save(runner.model.state_dict(), f"{runner.work_dir}/seen_{runner.rank}.pt")
        runner.log(seen=runner.epoch)
        runner.log_image("a/b", torch.linspace(0, 1, 6).view(1, 2, 3))

    def after_run(self, runner):
        runner.log(total=self.updates)
"""


@pytest.mark.both_forms
@pytest.mark.parametrize("buffers", [False, True])
def test_updates_averaged_weights_numbers_and_images(lab, buffers):
    lab.write("own.py", HOOKS)
    ema = {"type": "ema", "momentum": 0.2, "buffers": buffers}
    options = {"accumulate": 2, "log": "1 epoch", "data__batch_size": 2}
    result = lab.script(**options, hooks=[ema, call("own.Watcher")]).run(ranks=2)
    assert_same(dict(torch.load(result.folder / "seen_0.pt")), dict(result.weights))
    unwatched = lab.script(**options, hooks=[ema]).run(ranks=2, work="unwatched")
    assert_same(dict(result.weights), dict(unwatched.weights))
    assert result.column("updates") == pytest.approx([2, 5], abs=0.3)
    names = ("opening", "seen", "total")
    logged = [
        (r["step"], n, r[n]) for r in result.records("hook") for n in names if n in r
    ]
    assert logged == [
        (0, "opening", 1),
        (6, "seen", 0),
        (12, "seen", 1),
        (12, "total", 6),
    ]
    files = result.column("file", "image")
    assert files == ["visuals/a_b/iter_6.png", "visuals/a_b/iter_12.png"]
    pixels = np.array(Image.open(result.folder / files[0]))
    assert pixels.tolist() == [[0, 51, 102], [153, 204, 255]]
    assert result.status == "finished"


@pytest.mark.both_forms
def test_averaged_weights_need_an_average(lab):
    lab.write("own.py", HOOKS)
    assert "needs `ema`" in lab.script(hooks=[call("own.Watcher")]).fail().output


@pytest.mark.slow
@pytest.mark.both_forms
def test_the_trackers_get_a_hooks_numbers_and_images(lab):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    lab.write("own.py", HOOKS)
    log = {"to": ["tensorboard", "mlflow", "wandb"]}
    result = lab.script(hooks=["ema", call("own.Watcher")], log=log).run()
    assert "tracker has failed" not in result.output
    events = EventAccumulator(str(result.folder / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("hook/seen")] == [0, 1]
    assert [(event.step, event.width) for event in events.Images("a_b")] == [
        (6, 3),
        (12, 3),
    ]
    client = MlflowClient(f"sqlite:///{result.folder}/mlflow.db")
    run = (result.folder / "mlflow_run_id").read_text()
    assert client.get_run(run).data.metrics["hook/total"] == 12
    assert len(client.list_artifacts(run, "a_b")) == 2
    assert list(result.folder.glob("wandb/*/files/media/images/a_b*.png"))


def test_forms_of_an_image_and_of_a_number(tmp_path):
    colours = torch.randint(256, (3, 2, 4), dtype=torch.uint8)
    array = colours.permute(1, 2, 0).numpy()
    for image in (colours, colours / 255, colours[None], array, Image.fromarray(array)):
        assert (np.array(logged_image(image)) == array).all()
    assert logged_image(torch.zeros(5, 1, 2, 2)).size == (12, 8)
    with pytest.raises(ValueError, match="channels first"):
        logged_image(torch.zeros(8, 8, 3))
    for values in ({"a": torch.zeros(2)}, {"a": "text"}, {"step": 1}):
        with pytest.raises(ValueError, match="takes numbers|already"):
            HookRecords(tmp_path, 0).log(**values)


@pytest.mark.slow
def test_the_diffusion_examples_samples_are_the_digits_that_were_asked_for(lab):
    from sklearn.datasets import load_digits
    from sklearn.neighbors import KNeighborsClassifier

    result = lab.render(ROOT / "spec/examples/diffusion.yaml").run()
    files = result.column("file", "image")
    grid = np.array(Image.open(result.folder / files[-1])).reshape(10, 10, 10, 10)
    samples = grid.transpose(0, 2, 1, 3)[..., 1:9, 1:9].reshape(100, 64) / 16
    judged = KNeighborsClassifier().fit(*load_digits(return_X_y=True)).predict(samples)
    assert len(files) == 40 and (judged == np.arange(100) % 10).mean() > 0.9


def test_overfitting_scores_the_batches_that_it_trains_on(lab):
    noisy = call("toys.data.Points", size=400, noisy=True)
    script = lab.script(data__train=noisy, data__val=VAL, eval="accuracy", epochs=9)
    trace = lab.new_file("trace")
    result = script.run("--overfit", 2, ranks=2, env={"TRACE": trace})
    assert re.search(r"The loss fell from .* in 200 steps on 16 samples", result.output)
    assert re.findall(r"val epoch .* top1 (\S+)", result.output)[-1] == "1"
    assert len(read_trace(trace, "load 0")) == 2 * 16
    assert not result.folder.exists()
    stuck = lab.script(optimizer__lr=1e-7).run("--overfit", 1)
    assert "did NOT fall" in stuck.output
    assert "from 1 up" in script.fail("--overfit", 0).output


@pytest.mark.mostly_slow
@pytest.mark.parametrize("task", [*TASKS, "stream"])
def test_each_task_can_be_overfitted(lab, task):
    if task == "stream":
        script = lab.script(data__train=call("toys.data.Stream"), data__split="script")
    else:
        script = lab.script(TASKS[task](lab))
    assert re.search("The loss (fell|did NOT)", script.run("--overfit", 1).output)


def test_a_var_called_overfit_keeps_its_flag(lab):
    script = lab.script(vars={"overfit": 2}, epochs="${overfit}")
    assert script.run("--overfit", 1).checkpoint()["meta"]["epoch"] == 1
