"""`main(argv)`, in a real IPython kernel and under torchrun."""

import pytest
from jupyter_client import KernelManager

from lab import PATIENCE, VAL, Script, call, environment, wait_until

pytestmark = [pytest.mark.both_forms, pytest.mark.slow]
SETUP = """
import logging, multiprocessing, os, signal, sys, torch
sys.path.append({folder!r})
import train

def traces():
    handlers = [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    files = [os.path.realpath(f"/proc/self/fd/{{n}}") for n in os.listdir("/proc/self/fd")]
    held = [name for name in files if name.endswith((".lock", ".log"))]
    return handlers, logging.getLogger("train").handlers[:], held, sys.stdout

def same(model, path):
    saved = torch.load(path)["state_dict"]
    return all(value.equal(saved[name]) for name, value in model.state_dict().items())

before = traces()
"""
WAITING = """
import os, time

class Waits:
    def before_train_iter(self, runner):
        if runner.iter == 8 and os.path.exists("wait"):
            os.remove("wait")
            time.sleep(2)
"""


class Notebook:
    def __init__(self, folder):
        self.manager = KernelManager(transport="ipc", ip=str(folder / "k"))
        self.manager.start_kernel(cwd=folder, env=environment())
        self.client = self.manager.blocking_client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)

    def reply(self):
        while (message := self.client.get_shell_msg(timeout=PATIENCE))[
            "msg_type"
        ] != "execute_reply":
            pass
        return message["content"]

    def run(self, cell):
        self.client.execute(cell, stop_on_error=False)
        reply = self.reply()
        assert reply["status"] == "ok", "\n".join(reply["traceback"])


@pytest.fixture
def notebook(lab):
    notebook = Notebook(lab.folder)
    yield notebook
    notebook.client.stop_channels()
    notebook.manager.shutdown_kernel(now=True)


def test_two_calls_an_interrupt_and_an_edit(lab, notebook):
    lab.write("waiting.py", WAITING)
    script = lab.script(
        loss=call("toys.recipes.Tempered"),
        data__val=VAL,
        data__workers=1,
        eval="accuracy",
        hooks=["ema", call("waiting.Waits")],
    )
    notebook.run(SETUP.format(folder=str(script.path.parent)))
    notebook.run("one = train.main(['--work-dir', 'a', '--seed', 1])")
    log = (lab.folder / "a/train.log.json").read_text()
    notebook.run("two = train.main(['--work-dir', 'b'])")
    notebook.run("assert same(one, 'a/latest.pth') and not same(one, 'b/latest.pth')")
    notebook.run("assert same(two, 'b/latest.pth') and not two.training")
    assert (lab.folder / "a/train.log.json").read_text() == log
    notebook.run("assert not multiprocessing.active_children()")
    script.run(work="outside")
    notebook.run("assert same(two, 'outside/latest.pth')")
    notebook.run("assert same(train.main(['--work-dir', 'b']), 'b/latest.pth')")
    notebook.run("assert same(train.main(['--test', 'a/latest.pth']), 'a/latest.pth')")

    waiting = lab.write("wait", "")
    notebook.client.execute("train.main(['--work-dir', 'c'])", stop_on_error=False)
    wait_until(lambda: not waiting.exists())
    notebook.manager.interrupt_kernel()
    assert notebook.reply()["ename"] == "KeyboardInterrupt"
    notebook.run("assert traces() == before, traces()")
    assert script.run("--smoke").codes == [0]
    notebook.run("assert same(train.main(['--work-dir', 'c']), 'b/latest.pth')")
    notebook.run(f"%run {script.path} --work-dir d")
    notebook.run("assert same(two, 'd/latest.pth') and traces() == before")

    lab.write("waiting.py", WAITING.replace("8", "9"))
    notebook.client.execute("train.main(['--work-dir', 'e'])")
    notebook.reply()
    assert not (lab.folder / "e/latest.pth").exists()


@pytest.mark.parametrize("edits_the_script", [True, False])
def test_code_that_has_changed_since_its_import_never_trains(
    lab, notebook, edits_the_script
):
    module = lab.write("waiting.py", WAITING)
    script = lab.script(hooks=[call("waiting.Waits")])
    notebook.run("%load_ext autoreload")
    notebook.run(SETUP.format(folder=str(script.path.parent)))
    path = script.path if edits_the_script else module
    path.write_text(path.read_text() + "CHANGED = True\n")
    notebook.client.execute("train.main(['--work-dir', 'a'])", stop_on_error=False)
    assert notebook.reply()["status"] == "error"
    assert not (lab.folder / "a/latest.pth").exists()
    if edits_the_script:
        notebook.run(
            "import importlib; importlib.reload(train).main(['--work-dir', 'a'])"
        )


def test_two_calls_under_torchrun(lab):
    script = lab.script()
    twice = f"""
import sys, torch
sys.path.append({str(script.path.parent)!r})
import train
models = [train.main(["--work-dir", name]) for name in ("a", "b")]
assert not torch.distributed.is_initialized()
assert all(map(torch.equal, *(model.parameters() for model in models)))
"""
    Script(lab.write("twice.py", twice), lab).torchrun()
    assert (lab.folder / "b/latest.pth").exists()
