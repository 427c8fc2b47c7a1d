"""Python's arguments for each way of training the small MLP."""

import json
import tempfile
from pathlib import Path
from typing import Any

import specgen
from benchmarks.workload import BATCH


def loop(name: str, optimizer: str, samples: int) -> list[str]:
    return ["-m", "benchmarks.loops", name, optimizer, str(samples)]


def script(scratch: Path, optimizer: str, samples: int, **more: Any) -> list[str]:
    """A rendered script with all its defaults, for one epoch unless `more` has a length."""
    momentum = {"momentum": 0.9} if optimizer == "SGD" else {}
    spec = {
        "work_dir": "work",
        "model": {"_target_": "benchmarks.workload.Mlp"},
        "data": {
            "train": {"_target_": "benchmarks.workload.Samples", "size": samples},
            "batch_size": BATCH,
        },
        "optimizer": {"type": optimizer, "lr": 1e-3} | momentum,
    }
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "bench.yaml").write_text(json.dumps(spec | (more or {"epochs": 1})))
    (folder / "train.py").write_text(specgen.render(folder / "bench.yaml")["train.py"])
    return [str(folder / "train.py")]
