"""Rendering specs, running their scripts, and reading what the runs leave behind."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from forking import fork, free_port
from specgen.basis.traits import Traits
from specgen.checks.experiment import load_experiment
from specgen.checks.plain_keys import obstacles
from specgen.emit.rendering import render_files
from specgen.language.diagnostics import SpecError
from specgen.language.nodes import Node
from specgen.output.manifest import manifest_bytes

ROOT = Path(__file__).resolve().parents[1]
PATIENCE = 240  # seconds; only a hang should ever take this long


def call(target, **arguments):
    return {"_target_": target, **arguments}


def ref(path):
    return {"_ref_": path}


BASE = {
    "model": call("toys.models.Net"),
    "data": {"train": call("toys.data.Points"), "batch_size": 4},
    "epochs": 2,
    "optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9},
}
VAL = call("toys.data.Points", size=11, seed=1)


def changed(base, changes):
    """`data__workers=2` sets a nested key, and None removes one."""
    spec = json.loads(json.dumps(base))
    for path, value in changes.items():
        *parents, key = path.split("__")
        section = spec
        for parent in parents:
            section = section.setdefault(parent, {})
        if value is None:
            section.pop(key, None)
        else:
            section[key] = json.loads(json.dumps(value))
    return spec


def environment(**more):
    paths = os.pathsep.join([str(ROOT / "tests"), str(ROOT)])
    quiet = {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "WANDB_MODE": "offline",
    }
    quiet |= {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    quiet |= {"NO_ALBUMENTATIONS_UPDATE": "1", "HF_DATASETS_OFFLINE": "1"}
    return {**os.environ, "PYTHONPATH": paths, **quiet} | {
        k: str(v) for k, v in more.items()
    }


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


@dataclass
class Result:
    codes: list
    output: str
    folder: Path

    @property
    def log(self):
        lines = (self.folder / "train.log.json").read_text().splitlines()
        return [json.loads(line) for line in lines]

    @property
    def status(self):
        """A plain run has no status file, and a killed one stays `running`."""
        if (self.folder / "status.json").exists():
            return json.loads((self.folder / "status.json").read_text())["state"]
        return "finished" if self.log[-1]["mode"] == "finished" else "running"

    @property
    def metrics(self):
        return json.loads((self.folder / "metrics.json").read_text())

    @property
    def test_metrics(self):
        return json.loads((self.folder / "test" / "metrics.json").read_text())

    @property
    def evaluation_log(self):
        return (self.folder / "eval.log").read_text()

    @property
    def checkpoints(self):
        return sorted(path.name for path in self.folder.glob("*.pth"))

    @property
    def weights(self):
        return self.checkpoint()["state_dict"]

    def checkpoint(self, name="latest.pth"):
        import torch

        # A full script saves on the CPU; a plain one leaves tensors where they are.
        is_full = (self.folder / "status.json").exists()
        device = None if is_full else "cpu"
        return torch.load(self.folder / name, device, weights_only=True)

    def records(self, mode="train"):
        modes = [mode] if mode else ["train", "val"]
        return [record for record in self.log if record.get("mode") in modes]

    def column(self, name, mode="train"):
        return [record.get(name) for record in self.records(mode)]


class Job:
    """The ranks of a run that is still going."""

    def __init__(self, processes, output, folder):
        self.processes, self.output, self.folder = processes, output, folder

    def signal(self, number, ranks=None):
        """Signal each rank's process group, workers included, as torchrun does."""
        for rank, process in enumerate(self.processes):
            if process.is_alive() and (ranks is None or rank in ranks):
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, number)

    def wait(self):
        deadline = time.monotonic() + PATIENCE
        while any(process.is_alive() for process in self.processes):
            if any(process.exitcode == -signal.SIGKILL for process in self.processes):
                self.signal(signal.SIGKILL)
            if time.monotonic() > deadline:
                self.signal(signal.SIGKILL)
                raise AssertionError(f"The run hangs:\n{self.output.read_text()}")
            time.sleep(0.01)
        codes = [process.exitcode for process in self.processes]
        return Result(codes, self.output.read_text(errors="replace"), self.folder)


class Script:
    """A rendered script, launched from the lab's folder."""

    def __init__(self, path, lab):
        self.path, self.lab = path, lab

    @property
    def text(self):
        return self.path.read_text()

    def argv(self, flags, work):
        return [
            str(self.path),
            "--work-dir",
            str(self.lab.folder / work),
            *map(str, flags),
        ]

    def start(self, *flags, ranks=1, work="work", env=None):
        output, port, processes = self.lab.new_file("output"), free_port(), []
        for rank in range(ranks):
            launcher = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks}
            launcher |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            variables = environment(**(launcher if ranks > 1 else {}), **(env or {}))
            processes.append(
                fork(self.argv(flags, work), variables, self.lab.folder, output)
            )
        self.lab.jobs.append(Job(processes, output, self.lab.folder / work))
        return self.lab.jobs[-1]

    def run(self, *flags, **options):
        result = self.start(*flags, **options).wait()
        assert not any(result.codes), result.output
        return result

    def fail(self, *flags, **options):
        result = self.start(*flags, **options).wait()
        assert all(result.codes), result.output
        return result

    def start_torchrun(self, *flags, ranks=2, work="work", env=None, launcher=()):
        """The real launcher, in a fresh interpreter. Returns the process and its output file."""
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
        ]
        command += [
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
            *launcher,
        ]
        output = self.lab.new_file("output")
        with output.open("w") as file:
            process = subprocess.Popen(
                [*command, *self.argv(flags, work)],
                cwd=self.lab.folder,
                env=environment(**(env or {})),
                stdout=file,
                stderr=file,
            )
        return process, output

    def torchrun(self, *flags, work="work", **options):
        process, output = self.start_torchrun(*flags, work=work, **options)
        result = Result(
            [process.wait(PATIENCE)], output.read_text(), self.lab.folder / work
        )
        assert result.codes == [0], result.output
        return result


class Lab:
    """A scratch folder. Keyword arguments change the base spec; see `changed`."""

    def __init__(self, folder, form=None):
        self.folder, self.numbers, self.jobs = folder, itertools.count(), []
        self.form = form

    def load(self, path):
        """In this lab's form of script, if it has one."""
        experiment = load_experiment(path)
        form = {"script": Node(self.form)} if self.form else {}
        spec = experiment.spec.holding(experiment.spec.value | form)
        assert self.form != "plain" or not obstacles(Traits(spec))
        return replace(experiment, spec=spec)

    def new_file(self, stem):
        path = self.folder / f"{stem}_{next(self.numbers)}.txt"
        path.touch()
        return path

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def spec(self, base=BASE, **changes):
        return self.write(
            "exp.yaml", json.dumps(changed(base, changes), indent=1, ensure_ascii=False)
        )

    def text(self, base=BASE, **changes):
        return render_files(self.load(self.spec(base, **changes)))["train.py"]

    def render(self, path):
        folder = f"generated_{next(self.numbers)}"
        files = render_files(self.load(path))
        for name, text in files.items():
            self.write(f"{folder}/{name}", text)
        manifest = manifest_bytes(self.folder / folder, path, files)
        self.write(f"{folder}/manifest.json", manifest)
        return Script(self.folder / folder / "train.py", self)

    def script(self, base=BASE, **changes):
        return self.render(self.spec(base, **changes))

    def error(self, base=BASE, **changes):
        try:
            load_experiment(self.spec(base, **changes))
        except SpecError as error:
            return str(error)
        raise AssertionError("The spec was accepted.")


def assert_same(first, second, tolerance=0.0):
    """Two nestings of tensors and plain values are equal; bit for bit by default."""
    import torch

    if isinstance(first, dict):
        assert first.keys() == second.keys()
        pairs = [(first[key], second[key]) for key in first]
    elif isinstance(first, (list, tuple)):
        pairs = list(zip(first, second, strict=True))
    elif isinstance(first, (torch.Tensor, float)):
        torch.testing.assert_close(
            first, second, rtol=tolerance, atol=tolerance / 1000, equal_nan=True
        )
        return
    else:
        assert first == second
        return
    for pair in pairs:
        assert_same(*pair, tolerance)


def assert_same_run(first, second):
    """Everything that exact resume promises: state, best checkpoint and logged values."""
    for name in ["latest.pth"] + ["best.pth"] * (first.folder / "best.pth").exists():
        states = [result.checkpoint(name) for result in (first, second)]
        # A stream's library may write one place in several ways.
        notes = ("run", "history", "stream", "stream_parts")
        assert_same(*({k: v for k, v in s.items() if k not in notes} for s in states))
    timings = ("time", "data_time", "memory")
    logs = [
        [{k: v for k, v in r.items() if k not in timings} for r in result.records(None)]
        for result in (first, second)
    ]
    assert logs[0] == logs[1]


def assert_same_result(first, second):
    """What both forms of script promise alike: the weights, the best and the scores."""
    has_best = [(run.folder / "best.pth").exists() for run in (first, second)]
    assert has_best[0] == has_best[1]
    for name in ["latest.pth", "best.pth"][: 1 + has_best[0]]:
        one, other = first.checkpoint(name), second.checkpoint(name)
        assert one["meta"]["iter"] == other["meta"]["iter"]
        assert_same(dict(one["state_dict"]), dict(other["state_dict"]))
    assert scores_by_step(first) == scores_by_step(second)


def scores_by_step(result):
    """After a kill, a plain run's log repeats steps. The later lines count."""
    others = ("mode", "epoch", "iter", "step", "lr")
    return {
        record["step"]: {k: v for k, v in record.items() if k not in others}
        for record in result.records("val")
    }
