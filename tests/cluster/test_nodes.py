"""Two hosts, each with a torchrun agent started as the script's docstring says."""

import errno
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from hosts import ADDRESSES

from lab import BASE, VAL, Result, assert_same_run, call, changed, wait_until

SPEC = changed(
    BASE,
    {
        "model": call("toys.models.Net", noisy=True),
        "data__train": call("toys.data.Points", size=40, noisy=True),
        "data__val": VAL,
        "eval": {"type": "loss", "save_best": "loss"},
        "dist": {"nodes": 2},
        "device": "cpu",
        "checkpoint": "2 iters",
        "log": "1 iters",
    },
)
slow = pytest.mark.slow


def launch(host, script, *flags, work="work", env=None):
    docstring = script.text.split('"""')[1]  # as a user would copy it
    line = re.search(r"torchrun .*", docstring)[0].replace("HOST", ADDRESSES["alpha"])
    program, *options, last = shlex.split(line)
    assert last == "train.py"
    program = Path(sys.executable).with_name(program)
    env = dict(re.findall(r"export (\w+)=(\S+)", docstring)) | (env or {})
    return host.start(program, *options, *script.argv(flags, work), env=env)


def finish(lab, agents):
    wait_until(lambda: all(agent.poll() is not None for agent in agents))
    output = "".join(agent.output.read_text() for agent in agents)
    result = Result([agent.returncode for agent in agents], output, lab.folder / "work")
    assert not any(result.codes), output
    return result


@slow
def test_two_hosts_equal_one_host_with_as_many_ranks(lab, hosts):
    script = lab.script(SPEC, gpus=2, dist__mode="fsdp", checkpoint=None)
    result = finish(lab, [launch(host, script) for host in hosts])
    assert "4 x cpu" in result.output
    assert_same_run(result, script.run(ranks=4, work="one_host"))


@slow
@pytest.mark.parametrize("lost", ["beta", "alpha"])
def test_a_lost_host_comes_back(lab, hosts, lost):
    alpha, beta = hosts
    script = lab.script(SPEC)
    pause = {"TRIP": f"step 4 pause {int(lost == 'beta')}", "TRIP_ONCE": "1"}
    agents = [launch(host, script, env=pause) for host in hosts]
    wait_until((lab.folder / "tripped").exists)
    if lost == "beta":
        beta.crash()
        agents[1] = launch(beta, script)
    else:  # The rendezvous dies with the first host, so the other gives up too.
        alpha.crash()
        wait_until(lambda: agents[1].poll() is not None)
        agents = [launch(host, script) for host in hosts]
    result = finish(lab, agents)
    assert "at iteration 2." in result.output
    assert_same_run(result, script.run(ranks=2, work="unbroken"))


def start_ranks(hosts, script, *flags, work):
    """One rank on each host, without agents that would try again."""
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "alpha", "MASTER_PORT": "29500"}
    ranks = [
        host.start(
            sys.executable, *script.argv(flags, work), env=env | {"RANK": str(n)}
        )
        for n, host in enumerate(hosts)
    ]
    wait_until(lambda: all(rank.poll() is not None for rank in ranks))
    return [r.returncode for r in ranks], [r.output.read_text() for r in ranks]


@slow
@pytest.mark.parametrize("flags", [[], ["--test", "local/work/latest.pth"]])
def test_a_folder_that_a_host_cannot_see_is_refused(lab, hosts, flags):
    script = lab.script(SPEC)
    hosts[1].hide(lab.folder / "local")
    script.run(work="local/work", env={"TRIP": "step 1 SIGTERM"})
    codes, outputs = start_ranks(hosts, script, *flags, work="local/work")
    assert codes == [1, 1]
    assert "Ranks [1] cannot see" in outputs[0]
    assert "Traceback" not in "".join(outputs)
    assert Result(codes, "", lab.folder / "local/work").status == "stopped"


@slow
@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_a_disk_that_fills_during_a_background_save(lab, hosts, mode):
    alpha = hosts[0]
    alpha.hide(lab.folder / "small", size="1m")
    saving = {"every": "2 iters", "async": True}
    changes = {"model__width": 6000, "eval": None, "data__val": None}
    script = lab.script(SPEC, **changes, dist=mode, checkpoint=saving)
    command = [sys.executable, *script.argv([], "small/work")]
    failing = alpha.start(*command)
    wait_until(lambda: failing.poll() is not None)
    assert failing.returncode == 1
    assert os.strerror(errno.ENOSPC) in failing.output.read_text()
    assert "failed" in alpha.run("cat", "small/work/status.json")
    alpha.run("cp", "-a", "small/work", "work")
    resumed = script.run()
    assert "Resumed from" in resumed.output
    assert_same_run(resumed, script.run(work="unbroken"))


@slow
@pytest.mark.parametrize(
    ("mode", "background"), [("ddp", False), ("fsdp", False), ("fsdp", True)]
)
def test_slow_scoring_and_saving_do_not_trip_the_timeout(lab, mode, background):
    script = lab.script(
        SPEC,
        model=call("toys.disks.slow", model=SPEC["model"], seconds=5),
        dist={"nodes": 2, "mode": mode, "timeout": 3},
        eval={"type": call("toys.sharded.slow_metric", seconds=5), "every": "6 iters"},
        epochs=None,
        iters=6,
        checkpoint={"every": "2 iters", "async": background},
    )
    assert script.run(ranks=2).status == "finished"


@slow
def test_a_stalled_step_does_trip_the_timeout(lab):
    stall = call("toys.sharded.Stall", seconds=5)
    result = lab.script(SPEC, dist__timeout=3, hooks=[stall]).fail(ranks=2)
    assert "Timed out waiting 3000ms" in result.output
