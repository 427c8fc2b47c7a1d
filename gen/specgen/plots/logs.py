"""Reading the JSON logs of runs, ours, mmcv's and mmengine's, as series of numbers."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specgen.language.diagnostics import Place, Problem, SpecError
from specgen.runs.plain_logs import after_damage, without_repeats

Record = dict[str, Any]
Series = dict[int, float]  # by iteration
POSITION_KEYS = ("mode", "epoch", "iter", "step")


def log_files(run: Path) -> list[Path]:
    """mmcv starts a file at each resume, and names it for the time."""
    if not run.is_dir():
        return [run]
    if (run / "train.log.json").exists():
        return [run / "train.log.json"]
    if files := sorted(run.glob("*.log.json")) or sorted(run.glob("**/scalars.json")):
        return files
    hint = "name a work folder, or a `.log.json` file"
    raise SpecError(Problem(f"there is no log in `{run}`", help=hint))


def from_mmengine(record: Record) -> Record:
    """Its lines have no mode, and the `step` of an evaluation may count epochs."""
    if "iter" in record or any(key.endswith("lr") for key in record):
        return {"mode": "train", "epoch": 1, "iter": record["step"]} | record
    values = {key: value for key, value in record.items() if key != "step"}
    return {"mode": "val", "epoch": record["step"], "iter": 0} | values


def read_records(file: Path) -> Iterator[Record]:
    try:
        lines = file.read_text("utf-8-sig", errors="replace").split("\n")
    except OSError as error:
        raise SpecError(Problem(f"cannot read `{file}`: {error.strerror}")) from None
    for number, line in enumerate(lines, 1):
        line = after_damage(line.encode()).decode()
        try:
            record = json.loads(line) if line.strip() else {}
        except ValueError:
            if number == len(lines) and line.startswith("{"):
                return  # The run is writing this line just now.
            place = Place(str(file), number, source=line)
            hint = "the log to plot is the `.log.json` file"
            raise SpecError(Problem("this line is not JSON", place, hint)) from None
        match record:
            case {"mode": "train" | "val", "epoch": int(), "iter": int()}:
                yield record
            case {"mode": "train" | "val" | "start", "step": int()}:  # a plain script's
                yield {"iter": record["step"]} | record
            case {"mode": "hook", "step": int()}:
                yield {"iter": record["step"]} | record | {"mode": "train"}
            case {"step": int()} if "mode" not in record:
                yield from_mmengine(record)


def with_steps(records: list[Record]) -> Iterator[tuple[int, Record]]:
    """mmcv logs no global count, and in a `val` line its `iter` counts other batches."""
    train = [record for record in records if record["mode"] == "train"]
    restarts_each_epoch = any(
        later["epoch"] > earlier["epoch"] and later["iter"] <= earlier["iter"]
        for earlier, later in itertools.pairwise(train)
    )
    epoch = max(record["iter"] for record in train) if restarts_each_epoch else 0
    step = 0
    for record in records:
        if "step" in record:
            step = record["step"]
        elif record["mode"] == "train":
            step = (record["epoch"] - 1) * epoch + record["iter"]
        elif not train:  # Nothing tells an epoch's length, so epochs are counted.
            step = record["epoch"]
        yield step, record


def numbers_in(record: Record) -> Iterator[tuple[str, float]]:
    """With several optimizers, `lr` is a mapping by their names."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from (
                (f"{key}.{inner}", number) for inner, number in numbers_in(value)
            )
        elif type(value) in (int, float) and key not in POSITION_KEYS:
            yield key, value


def read_run(run: Path) -> dict[tuple[str, str], Series]:
    """The series by mode and name. Of an iteration that was repeated, the last counts."""
    records = without_repeats(r for file in log_files(run) for r in read_records(file))
    series: dict[tuple[str, str], Series] = {}
    for step, record in with_steps(records):
        for name, value in numbers_in(record):
            series.setdefault((record["mode"], name), {})[step] = value
    return {key: dict(sorted(points.items())) for key, points in series.items()}
