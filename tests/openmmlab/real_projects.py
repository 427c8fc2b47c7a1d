"""The real projects in their environments, and their stock configs made small."""

import json
import os
import pprint
import subprocess
from pathlib import Path

from lab import ROOT, environment
from specgen.importer.reading import read_config

SIZE_KEYS = ("img_scale", "scale", "scales", "crop_size", "size", "image_size")


class Project:
    def __init__(self, base, package):
        self.is_engine, self.package = base == "mmengine", package
        self.prefix = ROOT / ".venv-torch" / base
        (self.configs,) = self.prefix.glob(f"lib/python3.10/*/{package}/.mim/configs")
        self.process = None

    def start(self):
        reader, writer = os.pipe()
        side = Path(__file__).with_name("project_side.py")
        self.process = subprocess.Popen(
            [self.prefix / "bin/python", side, self.package, str(writer)],
            stdin=subprocess.PIPE,
            pass_fds=[writer],
            env=environment(PYTHONPATH="", HF_HUB_OFFLINE=1, MKL_NUM_THREADS=1),
            text=True,
        )
        os.close(writer)
        self.answers = os.fdopen(reader)

    def close(self):
        if self.process:
            self.process.communicate()
            self.answers.close()

    def attempt(self, folder, *job):
        """Whether a job of `project_side.py` went well, and what it printed."""
        if not self.process:
            self.start()
        output = folder / "output.txt"
        line = json.dumps([folder, output, *job], default=str)
        print(line, file=self.process.stdin, flush=True)
        return int(self.answers.readline()) == 0, output.read_text(errors="replace")

    def run(self, folder, *job):
        is_well, output = self.attempt(folder, *job)
        assert is_well, output[-5000:]
        return output

    def stock(self, name):
        config = read_config(self.configs / name)
        config["load_from"] = None
        for part in dictionaries(config):
            starts = dictionaries(part.get("init_cfg"))
            if any(s.get("type") == "Pretrained" or "checkpoint" in s for s in starts):
                part["init_cfg"] = None
            for key in ("pretrained", "teacher_ckpt"):
                if isinstance(part.get(key), str):
                    part[key] = None
            for key in part.keys() & {"workers_per_gpu", "num_workers"}:
                part[key] = 0
            if "persistent_workers" in part or "num_workers" in part:
                part["persistent_workers"] = False
        if self.is_engine:
            change(config, {"train_dataloader.batch_size": 2})
            for role in ("val", "test"):
                (config.get(f"{role}_dataloader") or {})["batch_size"] = 1
        else:
            loader = config["data"].get("train_dataloader", {})
            owner = loader if "samples_per_gpu" in loader else config["data"]
            owner["samples_per_gpu"] = 2
        return config


def dictionaries(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        for part in value:
            yield from dictionaries(part)


def smaller(value):
    if not isinstance(value, (list, tuple)) or not value:
        return value
    if tuple(value) == (511, 511):  # An hourglass halves its input seven times.
        return (127, 127)
    if all(type(side) is int for side in value) and max(value) >= 700:
        return type(value)(max(round(side / 192), 2) * 32 for side in value)
    return type(value)(map(smaller, value))


def shrink_pictures(config):
    for part in dictionaries(config):
        for key in part.keys() & set(SIZE_KEYS):
            part[key] = smaller(part[key])


def change(config, changes):
    """`a.0.b` sets one value, and `**.b` each `b` there is."""
    for path, value in changes.items():
        *parents, key = (int(p) if p.isdigit() else p for p in path.split("."))
        owners = [config]
        for parent in parents:
            if parent == "**":
                owners = [part for part in dictionaries(owners) if key in part]
            else:
                owners = [owner[parent] for owner in owners]
        assert owners, path
        for owner in owners:
            owner[key] = value
    return config


def config_text(config):
    lines = [f"{k} = {pprint.pformat(v, sort_dicts=False)}" for k, v in config.items()]
    return "\n".join(['inf = float("inf")'] * ("inf," in str(lines)) + lines) + "\n"
