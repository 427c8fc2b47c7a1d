"""The recipe for adding an option, followed on a copy of the generator."""

import re
import shutil
import sys

from lab import ROOT, Script, assert_same_run
from projects import shell

PAGE = (ROOT / "docs/architecture.md").read_text()


def follow_the_recipe(folder):
    for name in ("gen", "spec", "templates"):
        shutil.copytree(ROOT / name, folder / name)
    patches = re.findall(r"```diff\n# (\S+)\n(.*?)```", PAGE, re.DOTALL)
    assert len(patches) == 2
    for name, patch in patches:
        lines, text = patch.splitlines(keepends=True), (folder / name).read_text()
        old, new = ("".join(n[1:] for n in lines if n[0] != sign) for sign in "+-")
        assert text.count(old) == 1
        (folder / name).write_text(text.replace(old, new))


def test_the_new_option_works_and_old_runs_resume(lab):
    follow_the_recipe(lab.folder / "copy")

    def render(**clipping):
        spec = lab.spec(grad_clip={"max_norm": 1} | clipping)
        command = [sys.executable, "-m", "specgen", "render", spec, "-o", "out"]
        shell(*command, cwd=lab.folder, PYTHONPATH=lab.folder / "copy/gen")
        return Script(lab.folder / "out/exp/train.py", lab)

    before = lab.script(grad_clip=1)
    before.run(env={"TRIP": "step 3 SIGTERM"})
    strict = render(error_if_nonfinite=True)
    assert "grad_clip.error_if_nonfinite: None -> True" in strict.fail().output
    poisoned = strict.fail(work="poisoned", env={"TRIP": "step 2 nan"})
    assert "cannot be clipped" in poisoned.output
    assert_same_run(render().run(), before.run(work="unbroken"))
