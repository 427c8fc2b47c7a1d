"""The specs printed in the README and the docs render, and the tutorial can be followed."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import specgen
from forking import free_port
from lab import PATIENCE, ROOT, Result, wait_until
from manual import blocks, files_in
from projects import clean_environment, shell

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"


# The migration page has a test of its own, with the real mmdet.
SPECS = [
    pytest.param(page, number, id=f"{page.name}:{name}")
    for page in PAGES
    for number, (name, _) in enumerate(files_in(page, "ya?ml", "yaml"))
    if not Path(name).name.startswith(("_", ".")) and page.stem != "migration"
]


@pytest.mark.parametrize(("page", "number"), SPECS)
def test_a_printed_spec_renders(project, page, number):
    files = files_in(page, "ya?ml", "yaml")
    for name, text in [*files, files[number]]:  # It may extend another on its page.
        path = project.write(name, text)
    compile(specgen.render(path)["train.py"], "train.py", "exec")


def test_no_whole_spec_escapes_for_lack_of_a_name():
    assert SPECS
    for page in PAGES:
        named = {text for _, text in files_in(page, "ya?ml", "yaml")}
        for text in set(blocks(page, "ya?ml")) - named:
            keys = set(re.findall(r"^(\w+):", text, re.MULTILINE))
            assert not ({"model", "data"} <= keys and keys & {"epochs", "iters"}), page


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"],
    ids=lambda p: p.name,
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles
            ]


@pytest.mark.slow
def test_following_the_tutorial(project):
    for name, text in files_in(TUTORIAL, "python", "py") + files_in(
        TUTORIAL, "yaml", "yaml"
    ):
        project.write(name, text)
    commands = [
        shlex.split(line)
        for text in blocks(TUTORIAL, "sh")
        for line in text.splitlines()
    ]
    launch = next(command for command in commands if command[0] == "torchrun")
    run = Result([], "", Path("work_dirs/digits"))

    def environment():
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        return {
            "PATH": path,
            "PET_MASTER_ADDR": "127.0.0.1",
            "PET_MASTER_PORT": free_port(),
        }

    for command in commands:
        if command is not launch:
            shell(*command, **environment())
            continue
        with subprocess.Popen(command, env=clean_environment(**environment())) as job:
            wait_until(
                lambda: (run.folder / "best.pth").exists() or job.poll() is not None
            )
            job.send_signal(signal.SIGINT)
            job.wait(PATIENCE)
        assert run.status == "running"

    assert run.status == "finished"
    assert run.test_metrics["top1"] > 0.97
    assert Path("runs.png").exists()
    assert json.loads(Path("work_dirs/averaged/metrics.json").read_text())["top1"] > 0.9
