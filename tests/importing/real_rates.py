"""`python real_rates.py CASES RESULT`: the values under mmcv's or mmengine's runner."""

import json
import logging
import runpy
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (torch.nn.Parameter(torch.ones(1)) for _ in "ab")
        self.seen = {"lr": [], "momentum": []}

    def optimizer(self, bases):
        pairs = zip((self.first, self.second), bases, strict=True)
        groups = [{"params": [parameter], "lr": lr} for parameter, lr in pairs]
        return torch.optim.SGD(groups, momentum=0.9)

    def train_step(self, _, optimizer=None, optim_wrapper=None):
        optimizer = optimizer or optim_wrapper.optimizer
        for key, values in self.seen.items():
            values.append([group[key] for group in optimizer.param_groups])
        optimizer.step()
        return {}


def under_mmcv(case, model, loader, folder):
    from mmcv.runner import build_runner

    config, logger = case["config"], logging.getLogger("quiet")
    arguments = {"model": model, "optimizer": model.optimizer(case["bases"])}
    runner = build_runner(config["runner"], arguments | {"logger": logger})
    runner.register_training_hooks(
        config.get("lr_config"), momentum_config=config.get("momentum_config")
    )
    runner.run([loader], [("train", 1)])


def under_mmengine(case, model, loader, folder):
    from mmengine.optim import OptimWrapper
    from mmengine.runner import Runner

    Runner(
        model,
        folder,
        train_dataloader=loader,
        optim_wrapper=OptimWrapper(model.optimizer(case["bases"])),
        param_scheduler=case["config"]["param_scheduler"],
        train_cfg=case["config"]["train_cfg"],
        default_hooks=dict.fromkeys(["checkpoint", "logger", "timer", "runtime_info"]),
        log_level="ERROR",
    ).train()


def register_schedulers(path):
    """A project's own policy, without the rest of it, which needs compiled code."""
    from mmengine.registry import PARAM_SCHEDULERS

    sys.modules["mmdet.registry"] = SimpleNamespace(PARAM_SCHEDULERS=PARAM_SCHEDULERS)
    runpy.run_path(path)


def main(cases, result, *scheduler_files):
    time.sleep = lambda _: None  # mmcv waits two seconds before each epoch.
    for path in scheduler_files:
        register_schedulers(path)
    results = []
    for case in json.loads(Path(cases).read_text()):
        model = Recorder()
        loader = torch.utils.data.DataLoader(range(case["iters_per_epoch"]))
        run = under_mmcv if "runner" in case["config"] else under_mmengine
        with tempfile.TemporaryDirectory() as folder:
            run(case, model, loader, folder)
        results.append(model.seen)
    Path(result).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
