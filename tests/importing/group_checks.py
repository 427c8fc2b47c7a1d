"""Holding imported parameter groups against the real optimizer constructors."""

import json
import os
import subprocess
import sys
from pathlib import Path

import real_groups
from import_support import TOYS

from runtime.features.paramwise import multipliers_of
from specgen.checks.experiment import load_experiment
from specgen.importer.convert import convert


def rules_in(config):
    """A config's rules for parameters, if the default constructor applies them."""
    owner = config.get("optim_wrapper") or config["optimizer"]
    rules = None if owner.get("constructor") else owner.get("paramwise_cfg")
    return json.dumps([rules or {}, "optim_wrapper" in config], sort_keys=True)


def imported_rules(rules, is_engine):
    """None where the import leaves a TODO."""
    if is_engine:
        config = {
            "optim_wrapper": {
                "optimizer": real_groups.OPTIMIZER,
                "paramwise_cfg": rules,
            },
            "train_dataloader": {"dataset": {"a": 1}, "batch_size": 1},
            "train_cfg": {"type": "EpochBasedTrainLoop", "max_epochs": 1},
        }
    else:
        config = {
            "optimizer": real_groups.OPTIMIZER | {"paramwise_cfg": rules},
            "data": {"train": {"a": 1}, "imgs_per_gpu": 1},
            "runner": {"type": "EpochBasedRunner", "max_epochs": 1},
        }
    config["model"] = {"type": "Net"}
    imported = convert(config, "config.py", Path("exp.yaml"), TOYS)
    spec = load_experiment("exp.yaml", lambda *_: imported.text).spec
    return None if imported.todos else spec["optimizer.paramwise"].plain() or {}


def assert_real_groups(configs, folder, python_path):
    cases = map(json.loads, sorted(set(map(rules_in, configs))))
    cases = [case for case in cases if case[0] and imported_rules(*case) is not None]
    assert len(cases) > 3
    (folder / "rules.json").write_text(json.dumps(cases))
    done = subprocess.run(
        [sys.executable, real_groups.__file__, "rules.json", "groups.json"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, python_path))},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    real = json.loads((folder / "groups.json").read_text())
    for case, theirs in zip(cases, real, strict=True):
        model = real_groups.model_for(case[0])
        rules = imported_rules(*case)
        assert {
            n: list(multipliers_of(model, n, rules)) for n in theirs
        } == theirs, case
    print(f"{len(cases)} distinct rules for parameters")
