"""`python project_side.py PACKAGE DESCRIPTOR`, in a project's own environment.

The project is imported once. Each line of the input is a job, which runs in a forked
process, and whose status goes to that descriptor.
"""

import importlib
import importlib.util
import json
import os
import runpy
import signal
import socket
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import torch

PACKAGE = sys.argv[1]
TOOLS = Path(importlib.import_module(PACKAGE).__file__).parent / ".mim/tools"


def load_script(path):
    found = importlib.util.spec_from_file_location("rendered", path)
    module = sys.modules["rendered"] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def watch_losses(dies_at=None):
    losses, backward = [], torch.Tensor.backward

    def spy(loss, *arguments, **options):
        losses.append(loss.item())
        if len(losses) == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return backward(loss, *arguments, **options)

    torch.Tensor.backward = spy
    return losses


def run(path, *arguments):
    sys.argv = [str(path), *arguments]
    runpy.run_path(str(path), run_name="__main__")


def tool(name, *arguments):
    time.sleep = lambda _: None  # The runners wait between epochs.
    run(TOOLS / name, *arguments)


def recorded(path):
    """Runs a script, and notes its first weights, its batches and its losses."""
    script, batches, losses = load_script(path), [], watch_losses()
    usual_load, resume = script.Reader.load, script.Checkpoints.resume

    def load(reader, seed, indices):
        batches.extend([(seed, indices)] * (" load " in seed))
        return usual_load(reader, seed, indices)

    def start(checkpoints, *arguments, **options):
        torch.save({"state_dict": checkpoints.model.state_dict()}, "start.pth")
        return resume(checkpoints, *arguments, **options)

    script.Reader.load, script.Checkpoints.resume = load, start
    sys.argv = [path, "--work-dir", "ours"]
    script.main()
    Path("ours.json").write_text(json.dumps({"batches": batches, "losses": losses}))


def replayed(path, config):
    """The project's train.py, on the recorded run's weights, samples and seeds."""
    reseed, losses = load_script(path).reseed, watch_losses()
    batches = iter(enumerate(json.loads(Path("ours.json").read_text())["batches"]))
    usual = torch.utils.data.DataLoader.__iter__

    def replay(loader):
        for _, (iteration, (seed, indices)) in zip(range(len(loader)), batches):
            reseed(seed)
            batch = loader.collate_fn([loader.dataset[index] for index in indices])
            reseed(0, iteration, 0)
            yield batch

    def iterate(loader):  # Only training has batches of two.
        return (replay if loader.batch_sampler.batch_size == 2 else usual)(loader)

    torch.utils.data.DataLoader.__iter__ = iterate
    # An untrained model has equal scores, which mmdet's VOC leaves in any order.
    np.argsort = partial(np.argsort, kind="stable")
    tool(
        "train.py",
        config,
        "--work-dir",
        "theirs",
        "--cfg-options",
        "load_from=start.pth",
    )
    newest = max(Path("theirs").glob("[ei]*_*.pth"), key=lambda p: p.stat().st_mtime_ns)
    torch.save(dict(torch.load(newest)["state_dict"]), "theirs.pth")
    Path("theirs.json").write_text(json.dumps({"losses": losses}))


def finite_training(config):
    """Ends after the third step of the project's train.py."""
    losses, backward = watch_losses(), torch.Tensor.backward

    def spy(*arguments, **options):
        backward(*arguments, **options)
        if len(losses) == 3:
            os._exit(int(not torch.tensor(losses).isfinite().all()))

    torch.Tensor.backward = spy
    tool("train.py", config, "--work-dir", "theirs")


def untrained_test(config):
    Path("theirs").mkdir(exist_ok=True)
    untrained_checkpoint(config, "theirs/untrained.pth")
    is_mmcv = importlib.import_module(PACKAGE).__version__.startswith("2.")
    more = ("--out", "theirs/found.pkl") if is_mmcv else ("--work-dir", "theirs")
    tool("test.py", config, "theirs/untrained.pth", *more)


def on_two_ranks(path, folder, dies_at=None):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}

    def rank(number):
        own = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": "2"}
        os.environ.update(place | own)
        watch_losses(dies_at)
        run(path, "--work-dir", folder)

    codes = [wait(child) for child in [fork(rank, number) for number in "01"]]
    assert codes == [-signal.SIGKILL if dies_at else 0] * 2, codes


def classes_in_inference(config, checkpoint, picture):
    apis = importlib.import_module("mmdet.apis")
    model = apis.init_detector(config, checkpoint, device="cpu")
    apis.inference_detector(model, picture)
    names = getattr(model, "CLASSES", None) or model.dataset_meta["classes"]
    Path("classes.json").write_text(json.dumps(names))


def untrained_checkpoint(config, path):
    model = importlib.import_module("mmdet.apis").init_detector(config, device="cpu")
    torch.save({"state_dict": model.state_dict()}, path)


def coco_classes():
    kind = importlib.import_module("mmdet.datasets").CocoPanopticDataset
    names = getattr(kind, "CLASSES", None) or kind.METAINFO["classes"]
    Path("classes.json").write_text(json.dumps(names))


def fork(job, *arguments):
    if child := os.fork():
        return child
    status = 1
    try:
        signal.alarm(600)
        job(*arguments)
        status = 0
    except SystemExit as end:
        print(end.code or "")
        status = int(bool(end.code))
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def logged(folder, output, name, *arguments):
    os.chdir(folder)
    sys.path.insert(0, folder)
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    globals()[name](*arguments)


def stay_on_loopback(event, arguments):
    """A config may name weights to download, in a place that `stock` does not know."""
    if event == "socket.getaddrinfo" and arguments[0] not in (
        None,
        "localhost",
        "127.0.0.1",
    ):
        raise RuntimeError(f"It would download from {arguments[0]}.")


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    for part in ("models", "datasets", "apis"):
        importlib.import_module(f"{PACKAGE}.{part}")
    answers = os.fdopen(int(sys.argv[2]), "w", buffering=1)
    for line in sys.stdin:
        print(wait(fork(logged, *json.loads(line))), file=answers)
