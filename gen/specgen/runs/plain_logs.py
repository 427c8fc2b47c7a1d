"""What the log of a plain script tells, since it writes no other record of a run."""

import json
import os
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

START = b'{"mode": "start"'
LONGEST_LINE = 2**20

Record = dict[str, Any]


def mapping_in(text: bytes) -> Record:
    """Empty where a kill or a full disk has damaged it."""
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def last_record(log: Path) -> Record:
    """The last whole line, if a plain script wrote it. A full one's lines have `iter`."""
    try:
        with open(log, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - LONGEST_LINE, 0))
            ending = file.read()
    except OSError:
        return {}
    line = ending.rpartition(b"\n")[0].rpartition(b"\n")[2]
    record = mapping_in(after_damage(line))
    return record if "mode" in record and "iter" not in record else {}


def by_start(log: bytes) -> Iterator[tuple[Record, bytes]]:
    """Each start's header, with the lines that it added."""
    for text in log.split(START)[1:]:
        header, _, lines = text.partition(b"\n")
        if start := mapping_in(START + header):
            yield start, lines


def plain_starts(log: bytes, changed: float) -> Iterator[Record]:
    """As a full script's `runs.jsonl` would have them. `changed` is the log's time."""
    time = datetime.fromtimestamp(changed).astimezone().strftime("%Y-%m-%dT%H:%M:%S%z")
    for start, lines in by_start(log):
        script, checksum = start["script"]
        yield {
            "command": [script],
            "flags": {k: v for k, v in start["flags"].items() if k != "fresh"},
            "script": f"{checksum:08x}",
            "world_size": start.get("ranks", 1),
            "time": time,
            "iteration": start["step"],
            "finished": lines.startswith(b'{"mode": "finished"'),
            "best": start.get("best"),
            "code": start.get("code"),
            "datasets": start.get("datasets"),
        }


def without_repeats(records: Iterable[Record]) -> list[Record]:
    """A plain script's start repeats all that was logged after its checkpoint."""
    kept: list[Record] = []
    for record in records:
        if record["mode"] == "start":
            done = record["step"]
            kept = [
                earlier for earlier in kept if done and earlier.get("step", 0) <= done
            ]
        else:
            kept.append(record)
    return kept


def after_damage(line: bytes) -> bytes:
    """A full disk can cut a line short, and the next start then follows on it."""
    return line[max(line.rfind(START), 0) :]
