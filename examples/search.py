"""Optuna picks a script's flags, and reads each trial's score from `metrics.json`.

python examples/search.py generated/ablation/train.py --trials 20
"""

import argparse
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import optuna


def objective(script: str, trial: optuna.Trial) -> float:
    lr = trial.suggest_float("lr", 1e-4, 3e-2, log=True)
    width = trial.suggest_categorical("width", [4, 8, 16])
    # Named after its values, a trial that comes again resumes, or has finished.
    folder = Path(f"work_dirs/search/lr={lr},width={width}")
    flags = [f"--lr={lr}", f"--width={width}", f"--work-dir={folder}"]
    subprocess.run([sys.executable, script, *flags], check=True)
    # A script that a signal has stopped exits with 0 too, and its score is from midway.
    if json.loads((folder / "status.json").read_text())["state"] != "finished":
        sys.exit("The trial was stopped. The same command goes on.")
    return float(json.loads((folder / "metrics.json").read_text())["top1"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", help="one with the vars `lr` and `width`")
    parser.add_argument("--trials", type=int, default=20)
    args = parser.parse_args()
    sampler = optuna.samplers.TPESampler(seed=0)  # so that a second start asks the same
    study = optuna.create_study(direction="maximize", sampler=sampler)
    failed = subprocess.CalledProcessError  # A run that diverges ends no search.
    study.optimize(partial(objective, args.script), args.trials, catch=failed)
    print(json.dumps(study.best_params | {"top1": study.best_value}))


if __name__ == "__main__":
    main()
