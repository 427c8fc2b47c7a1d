"""Takes the place of `python` in a sweep, and trains nothing. It needs no torch.

It notes how it was started in `starts.jsonl`, and then does what `--tag` says.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

flags = dict(word[2:].partition("=")[::2] for word in sys.argv if word[:2] == "--")
folder, tag = Path(flags["work-dir"]), flags.get("tag", "")


def end(state):
    (folder / "status.json").write_text(json.dumps({"state": state}))
    os._exit(0)


signal.signal(signal.SIGTERM, lambda *_: tag == "hold deaf" or end("stopped"))
(folder / "status.json").write_text('{"state": "running"}')
start = {"argv": sys.argv[1:], "tag": tag, "pid": os.getpid()}
start["gpus"] = os.getenv("CUDA_VISIBLE_DEVICES")
with open("starts.jsonl", "a") as file:
    file.write(json.dumps(start) + "\n")

deadline = time.monotonic() + 240
while tag.startswith("hold") and not Path("go").exists():
    assert time.monotonic() < deadline
    time.sleep(0.01)
if tag == "raise" and not Path("mended").exists():
    raise ValueError("planted fault")
if tag == "die" and not Path("mended").exists():
    os.kill(os.getpid(), signal.SIGKILL)
if tag == "edit":
    Path(sys.argv[1]).write_text("# another script\n")
if tag != "quit" or Path("mended").exists():
    end("finished")
