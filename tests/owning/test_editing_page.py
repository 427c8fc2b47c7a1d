"""Following the manual's example of hand edits."""

import re
import shlex
from pathlib import Path

from lab import ROOT, Lab, Script, assert_same, wait_until


def apply(patch, path):
    lines = patch.splitlines(keepends=True)
    old, new = ("".join(x[1:] for x in lines if x[0] != skipped) for skipped in "+-")
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def test_the_worked_example_resumes_to_the_unbroken_runs_weights(project):
    page = (ROOT / "docs/editing.md").read_text().partition("## What an edit")[0]
    spec, path = Path("penalty.yaml"), Path("generated/penalty/train.py")
    for language, text in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page):
        if language == "yaml":
            spec.write_text(text)
        elif language == "diff":
            apply(text, spec if "AdamW" in text else path)
        else:
            for program, *words in map(shlex.split, text.splitlines()):
                assert program == "specgen" or words == [str(path)]
                if program == "specgen":
                    project.run(*words)
    assert "LR = 0.003" in path.read_text()
    script = Script(path.absolute(), Lab(project.folder))
    unbroken = script.run(work="unbroken")
    job = script.start()
    wait_until(lambda: (job.folder / "latest.pth").exists())
    job.signal(9)
    assert job.wait().status == "running"
    resumed = script.run()
    assert resumed.checkpoint()["log_weight"]["0"] != 0
    for name in ("state_dict", "trained", "log_weight"):
        assert_same(dict(resumed.checkpoint()[name]), dict(unbroken.checkpoint()[name]))
    assert resumed.metrics["top1"] > 0.9
