"""The rendered `train.sbatch` and plain `srun`, on a real Slurm of two nodes."""

import fcntl
import json
import os
import re
import shlex
import shutil
import sys
import time
from pathlib import Path

import pytest
from hosts import ADDRESSES, require

from lab import BASE, VAL, Result, assert_same_run, call, changed, wait_until

pytestmark = pytest.mark.slow

SPEC = changed(
    BASE,
    {
        "model": call("toys.models.Net", noisy=True),
        "data__train": call("toys.data.Points", size=40, noisy=True),
        "data__val": VAL,
        "eval": "loss",
        "log": "1 iters",
        "hooks": [call("toys.sharded.AwaitingSignal")],
        "slurm": {"partition": "low", "time": 30},
    },
)
CONFIGURATION = """
ClusterName=test
SlurmctldHost=alpha
SlurmUser=root
AuthType=auth/none
CredType=cred/none
# A requeued job waits this long before it starts again.
AuthInfo=cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
NodeName=alpha,beta CPUs=2 State=UNKNOWN
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=100
PartitionName=high Nodes=ALL PriorityTier=2
"""


class Slurm:
    """Its daemons trust anyone, and can be reached from the two hosts alone."""

    def __init__(self, lab, hosts):
        self.lab, self.run = lab, hosts[0].run
        text = CONFIGURATION.format(folder=lab.folder / "slurm")
        path = lab.write("slurm/slurm.conf", text)
        for name in ("state", *ADDRESSES):
            (path.parent / name).mkdir()
        programs = os.pathsep.join(
            [str(Path(sys.executable).parent), os.environ["PATH"]]
        )
        for host in hosts:
            host.env |= {"SLURM_CONF": str(path), "PATH": programs}
            del host.env[
                "GLOO_SOCKET_IFNAME"
            ]  # The host's name leads to the interface.
        hosts[0].start("slurmctld", "-D")
        for host in hosts:
            host.start("slurmd", "-D")
        wait_until(lambda: self.run("sinfo", "-hp", "low", "-o", "%t %D") == "idle 2")

    def submit(self, script, *options, flags=("--work-dir", "work"), env=()):
        file = script.path.with_name("train.sbatch").relative_to(self.lab.folder)
        return self.run("env", *env, "sbatch", "--parsable", *options, file, *flags)

    def submit_and_hold(self, script, *options, **more):
        """A job that waits in the middle of its first epoch until it is signalled."""
        job = self.submit(script, *options, env=["AWAIT_SIGNAL=1"], **more)
        wait_until(lambda: (self.lab.folder / "waiting").exists() or self.ended(job))
        assert not self.ended(job), self.output(job)
        return job

    def field(self, job, name):
        time.sleep(0.2)  # Asking without a pause would take the CPU from the job.
        return re.search(rf"\b{name}=(\S*)", self.run("scontrol", "show", "job", job))[
            1
        ]

    def ended(self, job):
        return self.field(job, "JobState") in ("COMPLETED", "FAILED", "CANCELLED")

    def output(self, job):
        return (self.lab.folder / f"slurm-{job}.out").read_text()

    def wait(self, job, work="work"):
        wait_until(lambda: self.ended(job))
        return Result(
            [self.field(job, "ExitCode")], self.output(job), self.lab.folder / work
        )

    def restart(self, job, work="work"):
        """Wait until the job is requeued, and then until it has finished."""
        wait_until(lambda: self.field(job, "Restarts") == "1" or self.ended(job))
        assert self.field(job, "Restarts") == "1", self.output(job)
        if self.field(job, "TimeLimit") != "00:30:00":
            # Slurm refuses a change while it is still clearing the job away.
            wait_until(lambda: self.field(job, "JobState") != "COMPLETING")
            self.run("scontrol", "update", f"jobid={job}", "TimeLimit=30")
        result = self.wait(job, work)
        assert (result.codes, result.status) == (["0:0"], "finished"), result.output
        assert "has stopped at iteration 3." in result.output
        assert re.search(r"Resumed from .*iter_3\.", result.output)
        return result


@pytest.fixture
def slurm(lab, hosts):
    require("slurmctld", "slurmd", "sbatch")
    return Slurm(lab, hosts)


def test_warned_of_its_time_limit_a_job_requeues_itself(lab, slurm):
    script = lab.script(SPEC, dist={"mode": "fsdp", "nodes": 2}, data__workers=1)
    folder = shutil.move(script.path.parent, lab.folder / "my scripts $HOME 'a'")
    script.path = folder / "train.py"
    job = slurm.submit_and_hold(script, flags=["--work-dir", "my runs/a *"])
    slurm.run("scontrol", "update", f"jobid={job}", "TimeLimit=2")
    result = slurm.restart(job, "my runs/a *")
    assert_same_run(result, script.run(ranks=2, work="unbroken"))


def test_scontrol_requeue(lab, slurm):
    script = lab.script(SPEC, gpus=2, device="cpu", checkpoint={"async": True})
    job = slurm.submit_and_hold(script)
    slurm.run("scontrol", "requeue", job)
    assert_same_run(slurm.restart(job), script.run(ranks=2, work="unbroken"))


@pytest.mark.parametrize("partition", ["low", "graceful"])
def test_preemption(lab, slurm, partition):
    script = lab.script(SPEC, dist="none", slurm__partition=partition)
    job = slurm.submit_and_hold(script)
    slurm.run("sbatch", "--partition=high", "--nodes=2", "--exclusive", "--wrap=true")
    assert_same_run(slurm.restart(job), script.run(work="unbroken"))


def test_a_cancelled_job_saves_and_stays_cancelled(lab, slurm):
    job = slurm.submit_and_hold(lab.script(SPEC))
    slurm.run("scancel", job)
    result = slurm.wait(job)
    assert (result.status, result.checkpoint()["meta"]["iter"]) == ("stopped", 3)
    assert slurm.field(job, "JobState") == "CANCELLED"
    assert slurm.field(job, "Restarts") == "0"


def test_a_failed_run_is_not_requeued(lab, slurm):
    script = lab.script(SPEC, dist={"nodes": 2})
    job = slurm.submit(script, env=["TRIP=step 2 raise 1"])
    result = slurm.wait(job)
    assert "planted fault" in result.output
    assert (result.codes, result.status) == (["1:0"], "failed")
    assert slurm.field(job, "Restarts") == "0"


def test_text_stays_text_and_a_failed_setup_ends_the_job(lab, slurm):
    text = """a "b" 'c' \\ \\" $(touch ran) `touch ran` # é; --nodes=2 \\"""
    setup = ['echo "$SLURM_JOB_NAME" > name', "false", "touch ran"]
    options = {"comment": text, "job_name": text, "exclusive": True}
    slurm_keys = {"setup": setup, "options": options, "cpus": 2, "account": "a#b"}
    job = slurm.submit(lab.script(SPEC, slurm=slurm_keys | {"time": "1-02:03"}))
    assert slurm.wait(job).codes == ["1:0"]
    assert f"Comment={text}" in slurm.run("scontrol", "show", "job", job)
    assert (lab.folder / "name").read_text() == text + "\n"
    assert not (lab.folder / "ran").exists()
    fields = [slurm.field(job, name) for name in ("TimeLimit", "CPUs/Task", "Account")]
    assert fields == ["1-02:03:00", "2", "a#b"]


def test_a_sweep_is_an_array_whose_tasks_requeue_by_themselves(lab, slurm):
    text = """a "b" 'c' $(touch ran) `touch ran` * # %j é"""
    script = lab.script(
        SPEC,
        vars={"text": "a"},
        hooks=[*SPEC["hooks"], call("argparse.Namespace", text="${text}")],
        sweep={"text": text, "seed": [1, 2]},
    )
    runs = script.path.with_name("sweep.txt")
    lines = [shlex.split(line) for line in runs.read_text().splitlines()]
    folders = [line[-1].removeprefix("--work-dir=") for line in lines]
    array = slurm.submit(script, flags=[], env=["AWAIT_SIGNAL=1", "TRACE=steps"])
    first, last = f"{array}_1", f"{array}_2"
    steps = lab.folder / "steps"
    wait_until(lambda: steps.exists() and steps.read_text().count('"step"') == 2 * 3)
    lock = lab.folder / folders[0] / "sweep.out"
    with lock.open() as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def refusal(*flags):
        task = slurm.submit(script, "--array=1", flags=flags) + "_1"
        result = slurm.wait(task)
        assert result.codes == ["1:0"]
        return result.output

    # The last task has the number of the whole array, and must requeue itself alone.
    slurm.run("scancel", "--batch", "--signal=USR1", last)
    wait_until(lambda: slurm.field(last, "Restarts") == "1" or slurm.ended(last))
    assert slurm.field(first, "JobState") == "RUNNING"
    slurm.run("scancel", "--batch", "--signal=USR1", first)
    for (*flags, _), task, folder in zip(lines, (first, last), folders, strict=True):
        result = slurm.restart(task, folder)
        assert_same_run(result, script.run(*flags, work=f"unbroken_{task}"))
        for start in (result.folder / "runs.jsonl").read_text().splitlines():
            assert json.loads(start)["flags"]["text"] == text
    assert not (lab.folder / "ran").exists()
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "Another job is running" in refusal()
    assert "sweep.txt sets --seed" in refusal("--seed", "9")
    runs.write_text(runs.read_text().replace("--seed=1", "--seed=3"))
    assert "not the one that this job was rendered with" in refusal()


@pytest.mark.parametrize(
    ("ranks", "launcher"),
    [
        (1, "--ntasks=1 python"),
        (2, "--nodes=2 --ntasks=2 python"),
        (
            2,
            (
                "--nodes=2 --ntasks=2 torchrun --nnodes=2 --rdzv-backend=c10d "
                "--rdzv-endpoint=alpha:29400 --rdzv-id=train"
            ),
        ),
    ],
    ids=["one_task", "two_tasks", "torchrun"],
)
def test_srun(lab, slurm, ranks, launcher):
    script = lab.script(SPEC)
    output = slurm.run("srun", "--time=4", *launcher.split(), *script.argv([], "work"))
    result = Result([0], output, lab.folder / "work")
    assert_same_run(result, script.run(ranks=ranks, work="unbroken"))
