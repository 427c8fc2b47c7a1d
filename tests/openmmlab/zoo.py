"""`make zoo`: one config of each of mmdet's model folders, through import and `--smoke`.

The pictures are toy ones, large sizes are cut to a sixth, few boxes are sampled, and no
weights are fetched. Where a script fails, the project's own train.py is tried for three
steps on the same config, and then its test.py. Where one of those fails too, all are
tried at full size.

Each outcome is added to a file. The next call goes on from there, and tries again where
a script alone has failed.
"""

import argparse
import copy
import json
import re
import resource
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from real_projects import Project, config_text, dictionaries, shrink_pictures
from toy_sets import write_coco, write_videos, write_voc

from specgen import SpecError, render
from specgen.importer.convert import import_config
from specgen.importer.projects import Choices

FAILS_THERE = "fails under the project's runner too"
TOO_LARGE = "needs more memory than the limit"
OUT_OF_MEMORY = re.compile(r"MemoryError|can't allocate memory|bad_alloc")


def choose(project, folder):
    """Of the configs that train, the one with the shortest name; on COCO, if any is."""
    paths = sorted(
        folder.rglob("*.py"), key=lambda p: ("coco" not in p.name, len(p.name), p)
    )
    for path in paths:
        try:
            config = project.stock(path)
        except (SpecError, KeyError, TypeError):
            continue
        if config.get("model") and (
            config.get("optim_wrapper") or config.get("optimizer")
        ):
            return path, config
    return None, None


def last_words(output):
    errors = re.findall(r"^\w*(?:Error|Exception)\b.*", output, re.MULTILINE)
    return ["", *output.strip().splitlines(), *errors][-1][:200]


def take_fewer_boxes(config):
    for part in dictionaries(config["model"]):
        if "pos_fraction" in part and "num" in part:
            part["num"] = min(part["num"], 16)
        if "max_per_img" in part and "nms" in part:
            part["max_per_img"] = min(part["max_per_img"], 16)


def outcome(project, config, home):
    small = copy.deepcopy(config)
    shrink_pictures(small)
    take_fewer_boxes(small)
    kind, cause = trial(project, small, home)
    # Some models need more pixels or boxes than that.
    return trial(project, config, home) if kind == FAILS_THERE else (kind, cause)


def trial(project, config, home):
    (path := home / "config.py").write_text(config_text(config))
    imported = import_config(path, spec := home / "exp.yaml", Choices())
    spec.write_text(imported.text)
    (home / "train.py").write_text(render(spec)["train.py"])
    is_well, output = project.attempt(home, "run", "train.py", "--smoke")
    if is_well:
        return "trains", "; ".join(imported.todos)
    if OUT_OF_MEMORY.search(output):
        return TOO_LARGE, last_words(output)
    if "implementation for device cpu not found" in output:
        return "needs an operator that mmcv has only for GPUs", last_words(output)
    if last_words(output).startswith("FileNotFoundError") and "data/" in output:
        return "needs data for which there is no toy set", last_words(output)
    is_possible, theirs = project.attempt(home, "finite_training", "config.py")
    if is_possible:  # The script may have failed in its evaluation.
        is_possible, theirs = project.attempt(home, "untrained_test", "config.py")
    shutil.rmtree(home / "theirs", ignore_errors=True)
    if not is_possible:
        return FAILS_THERE, f"{last_words(output)} | {last_words(theirs)}"
    if imported.todos:
        return "fails with a TODO", "; ".join(imported.todos)
    return "FAILS", last_words(output)


def recorded(record, base):
    """The last outcome of each folder."""
    lines = record.read_text().splitlines() if record.exists() else []
    entries = map(json.loads, lines)
    return {each["folder"]: each["kind"] for each in entries if each["base"] == base}


def write_toy_sets(project, home):
    (home / "configs").symlink_to(project.configs)
    project.run(home, "coco_classes")
    write_coco(home / "data/coco", json.loads((home / "classes.json").read_text()))
    write_voc(home / "data/VOCdevkit")
    for year in (2019, 2021):
        write_videos(home / f"data/youtube_vis_{year}")


def survey(base, names, record):
    project, earlier = Project(base, "mmdet"), recorded(record, base)
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        write_toy_sets(project, home)
        for folder in sorted(project.configs.glob("[!_]*/")):
            is_open = earlier.get(folder.name, "FAILS") == "FAILS"
            is_wanted = folder.name in names if names else is_open
            if folder.name == "common" or not is_wanted:
                continue
            path, config = choose(project, folder)
            if config:
                kind, cause = outcome(project, config, home)
                entry = {"base": base, "folder": folder.name, "kind": kind}
                with record.open("a") as file:
                    print(json.dumps(entry | {"cause": cause}), file=file)
                print(f"{base} {folder.name}/{path.name}: {kind}. {cause}", flush=True)
    project.close()
    counts = Counter(recorded(record, base).values())
    print(base, dict(counts))
    return counts["FAILS"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", help="only these, whether done or not")
    parser.add_argument("--base", nargs="+", default=["mmcv", "mmengine"])
    parser.add_argument("--record", type=Path, default="work_dirs/zoo.jsonl")
    parser.add_argument("--gigabytes", type=int, default=10, help="for one process")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (args.gigabytes * 2**30,) * 2)
    args.record.parent.mkdir(parents=True, exist_ok=True)
    failures = [survey(base, args.folders, args.record) for base in args.base]
    raise SystemExit(sum(failures))
