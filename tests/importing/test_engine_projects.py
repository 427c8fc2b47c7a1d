"""A project of the user's, on the real mmengine."""

import pytest
from toy_configs import ENGINE, REGISTRY, SHOP

from lab import assert_same, assert_same_run

OWN_STEP = """
@MODELS.register_module()
class Twice(Line):
    def train_step(self, data, optim_wrapper):
        for _ in range(2):
            loss, log_vars = self.parse_losses(self(**data, mode="loss"))
            optim_wrapper.update_params(loss)
        return log_vars | {"passes": 2}
"""
HOOKS = """
from mmengine.hooks import Hook
from mmengine.logging import MessageHub
from mmengine.registry import HOOKS
from toys.faults import trip

@MODELS.register_module()
class Timed(Line):
    power = 1

    def forward(self, inputs, data_samples, mode):
        found = super().forward(inputs, data_samples, mode)
        if mode != "loss":
            return found
        trip("step")
        hub = MessageHub.get_current_instance()
        place = {f"at_{k}": torch.tensor(hub.get_info(k) + 0.0) for k in ("epoch", "iter")}
        return {"loss": found["loss_line"] * self.power, **place}

@HOOKS.register_module()
class Switch(Hook):
    def __init__(self, epoch):
        self.epoch = epoch

    def before_train_epoch(self, runner):
        if runner.epoch == self.epoch:
            runner.model.power = 0.5

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        outputs["power"] = runner.model.power
        runner.message_hub.update_scalar("train/seen", len(data_batch["inputs"]))

@HOOKS.register_module()
class Saver(Hook):
    def before_save_checkpoint(self, runner, checkpoint):
        checkpoint["mine"] = 1

@HOOKS.register_module()
class Halver(Hook):
    priority = "HIGH"

    def after_train_epoch(self, runner):
        runner.optim_wrapper.param_groups[0]["lr"] /= 2

@MODELS.register_module()
class Doubled(Line):
    def parse_losses(self, losses):
        total, values = super().parse_losses(losses)
        return 2 * total, values
"""


@pytest.fixture(autouse=True)
def shop(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    lab.write("shop/__init__.py", "")
    lab.write("shop/registry.py", REGISTRY)
    lab.write("shop/parts.py", SHOP)


def test_an_mmengine_project_trains_on_two_ranks(imported, lab):
    imported(ENGINE, "--strict")
    script = lab.render(lab.folder / "exp.yaml")
    result = script.run(ranks=2)
    assert result.column("lr") == pytest.approx([0.15, 0.2, 0.2, 0.2, 0.2, 0.02])
    assert result.column("epoch", "val") == [4, 6]
    assert result.checkpoints == [
        "best.pth",
        "epoch_3.pth",
        "epoch_6.pth",
        "latest.pth",
    ]
    assert result.metrics["line/count"] == 700 and result.metrics["line/error"] < 0.2
    tested = script.run("--test", result.folder / "latest.pth")
    assert tested.test_metrics == result.metrics


def test_an_imported_strategy_shards_and_its_hook_stops(imported, lab):
    changes = """
strategy = dict(type="FSDPStrategy")
train_cfg = dict(by_epoch=True, max_epochs=6)
custom_hooks = [dict(type="EarlyStoppingHook", monitor="line/error", min_delta=99, patience=2)]
"""
    imported(ENGINE + changes, "--strict")
    result = lab.render(lab.folder / "exp.yaml").run(ranks=2)
    assert result.column("epoch", "val") == [1, 2, 3]


def test_a_models_own_train_step_is_called(imported, lab):
    lab.write("shop/parts.py", SHOP + OWN_STEP)
    changes = "del optim_wrapper['clip_grad']; model['type'] = 'Twice'\n"
    changes += "optim_wrapper['optimizer'] = dict(type='Adam', lr=0.1)"
    assert imported(ENGINE + changes, "--strict")["forward"] == "mmengine_step"
    result = lab.render(lab.folder / "exp.yaml").run(ranks=2)
    assert set(result.column("passes")) == {2} and "WARNING" not in result.output
    saved = result.checkpoint()
    assert saved["optimizer"]["state"][0]["step"] == 2 * saved["meta"]["iter"]


@pytest.mark.slow
def test_a_train_step_that_the_import_did_not_see_is_not_passed_over(imported, lab):
    imported(ENGINE + "model['type'] = 'Twice'", "--strict")
    lab.write("shop/parts.py", SHOP + OWN_STEP)
    spec = lab.folder / "exp.yaml"
    assert "does not call Twice.train_step" in lab.render(spec).fail().output
    spec.write_text(spec.read_text().replace("default_scope: shop", ""))
    assert lab.render(spec).run().output.count("does not call Twice.train_step") == 1


@pytest.mark.slow
def test_a_projects_hook_runs_unchanged_and_its_switch_survives_a_resume(imported, lab):
    lab.write("shop/parts.py", SHOP + HOOKS)
    changes = """
model["type"] = "Timed"
custom_hooks = [dict(type="Switch", epoch=1)]
train_cfg = dict(by_epoch=True, max_epochs=3)
default_hooks = dict(logger=dict(interval=1))
"""
    imported(ENGINE + changes, "--strict")
    script = lab.render(lab.folder / "exp.yaml")
    whole = script.run(work="whole")
    assert whole.column("power") == [1] * 3 + [0.5] * 6
    assert whole.column("seen") == [4] * 9
    assert whole.column("at_iter") == [*range(9)]
    assert whole.column("at_epoch") == [n // 3 for n in range(9)]
    assert script.run(env={"TRIP": "step 7 SIGTERM"}).status == "stopped"
    assert_same_run(whole, script.run())


def test_a_hook_with_a_stage_that_scripts_lack_is_refused(imported, lab):
    lab.write("shop/parts.py", SHOP + HOOKS)
    imported(ENGINE + "custom_hooks = [dict(type='Saver')]")
    output = lab.render(lab.folder / "exp.yaml").fail().output
    assert "no stage at which to call Saver.before_save_checkpoint" in output


@pytest.mark.slow
def test_a_hook_changes_the_rate_for_good_or_is_refused(imported, lab):
    lab.write("shop/parts.py", SHOP + HOOKS)
    config = (
        ENGINE + "custom_hooks = [dict(type='Switch', epoch=9), dict(type='Halver')]"
    )
    config += "; model['type'] = 'Timed'"
    imported(config)
    assert (
        "Halver changes a learning rate"
        in lab.render(lab.folder / "exp.yaml").fail().output
    )
    imported(config + "; del param_scheduler")
    result = lab.render(lab.folder / "exp.yaml").run(work="unscheduled")
    assert result.column("lr") == [0.2 / 2**epoch for epoch in range(6)]
    assert result.output.count("not their classes'") == 1


def test_a_models_own_parse_losses_gives_the_total(imported, lab):
    lab.write("shop/parts.py", SHOP + HOOKS)
    imported(ENGINE + "model['type'] = 'Doubled'", "--strict")
    result = lab.render(lab.folder / "exp.yaml").run()
    doubled = [2 * value for value in result.column("loss_line")]
    assert result.column("loss") == pytest.approx(doubled)


def test_a_config_that_only_tests_scores_a_checkpoint(imported, lab):
    imported(ENGINE, "--strict")
    trained = lab.render(lab.folder / "exp.yaml").run(work="trained")
    changes = """
test_dataloader, test_evaluator, test_cfg = val_dataloader, val_evaluator, dict()
del train_dataloader, optim_wrapper, train_cfg, val_dataloader, val_evaluator
"""
    spec = imported(ENGINE + changes, "--strict")
    assert not spec.keys() & {"epochs", "optimizer"}
    script = lab.render(lab.folder / "exp.yaml")
    tested = script.run("--test", trained.folder / "latest.pth")
    assert_same(tested.test_metrics, trained.metrics)
