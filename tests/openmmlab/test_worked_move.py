"""The migration page's commands, in a folder laid out as an mmdetection checkout is."""

import ast
import os
import shlex
import shutil
import sys
from pathlib import Path

from toy_sets import write_coco

from forking import free_port
from lab import ROOT, Result
from manual import blocks, files_in
from projects import shell

PAGE = ROOT / "docs/migration.md"
CLASSES = ("RBC", "WBC", "Platelets")


def test_following_the_page(project, projects):
    mmdet = projects("mmengine", "mmdet")
    for name in ("configs", "tools"):
        Path(name).symlink_to(mmdet.configs.with_name(name))
    write_coco(Path("data/cells"), CLASSES, count=4)
    shutil.copy(min(Path("data/cells/val2017").iterdir()), "smear.jpg")
    stock = "configs/retinanet/retinanet_r18_fpn_1x_coco.py"
    mmdet.run(project.folder, "untrained_checkpoint", stock, "retinanet_r18_coco.pth")
    for name, text in files_in(PAGE, "python", "py") + files_in(PAGE, "yaml", "yaml"):
        project.write(name, text)
    with open("cells.py", "a") as config:  # Two steps leave every score low.
        config.write('model["test_cfg"] = dict(score_thr=0.001)\n')
    variables = {
        "PATH": os.pathsep.join(
            [
                str(mmdet.prefix / "bin"),
                str(Path(sys.executable).parent),
                os.environ["PATH"],
            ]
        ),
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": free_port(),
    }
    lines = [line for text in blocks(PAGE, "sh") for line in text.splitlines()]
    *_, tested, detected = (shell(*shlex.split(line), **variables) for line in lines)
    run = Result([], "", Path("work_dirs/cells"))
    assert run.status == "finished" and run.column("epoch", "val") == [1, 2]
    assert f"coco/bbox_mAP_50: {round(run.metrics['bbox_mAP_50'], 3):.4f}" in tested
    (names,) = (line for line in detected.splitlines() if line.startswith("['"))
    assert set(ast.literal_eval(names)) <= set(CLASSES)
