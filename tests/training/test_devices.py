import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lab import call
from parts.training.data_parallel import (
    InBfloat16,
    ListParallel,
    merge_outputs,
)
from toys.faults import read_trace

pytestmark = [
    pytest.mark.skipif(
        torch.cuda.is_available(), reason="covers machines without a GPU"
    ),
]
TRACE = {"TRACE": "trace"}


@pytest.mark.both_forms
@pytest.mark.parametrize("gpus", [3, [4, 1, 2]])
def test_dp_loads_one_batch_for_all_devices(lab, gpus):
    result = lab.script(dist="dp", gpus=gpus, epochs=1).run(env=TRACE)
    assert [line[1] for line in read_trace(lab.folder / "trace", "step")] == [12, 10]
    assert "NO GPU WAS FOUND" in result.output


@pytest.mark.parametrize("is_one_argument", [False, True])
def test_dp_splits_lists_by_sample_and_averages_losses(is_one_argument):
    images, targets = [torch.full((2, 2), i) for i in range(5)], [
        {"boxes": torch.ones(i, 4)} for i in range(5)
    ]
    arguments = (len, [images, targets]) if is_one_argument else (images, targets)
    inputs, _ = ListParallel(torch.nn.Identity()).scatter(arguments, {}, ["cpu", "cpu"])
    inputs = [part[1] for part in inputs] if is_one_argument else inputs
    assert [[int(image[0, 0]) for image in part[0]] for part in inputs] == [
        [0, 1, 2],
        [3, 4],
    ]
    assert [[len(target["boxes"]) for target in part[1]] for part in inputs] == [
        [0, 1, 2],
        [3, 4],
    ]
    outputs = [
        {"loss": torch.tensor(value), "scores": torch.ones(2), "num_samples": 2}
        for value in (1.0, 3.0)
    ]
    merged = merge_outputs(outputs, torch.device("cpu"))
    assert (merged["loss"], len(merged["scores"]), merged["num_samples"]) == (2, 4, 4)


@pytest.mark.both_forms
def test_one_process_modes_refuse_several(lab):
    script = lab.script(dist="none")
    assert "`dist: ddp`" in script.fail(ranks=2).output
    assert not re.search("init_process_group|DistributedData", script.text)
    assert script.run().status == "finished"


def test_the_launchers_count_wins_with_a_warning(lab):
    output = lab.script(gpus=4, device="cpu").run(ranks=2).output
    assert "global batch is 8, not 16" in output and "NO GPU" not in output


def test_a_missing_device_is_named(lab):
    assert "No cuda device" in lab.script().fail("--device", "cuda").output


def test_unused_parameters_name_the_key_that_allows_them(lab):
    model = call("toys.models.Net", spare=True)
    assert (
        "set `dist.find_unused_parameters: true`"
        in lab.script(model=model).fail(ranks=2).output
    )
    assert (
        lab.script(model=model, dist__find_unused_parameters=True).run(ranks=2).status
        == "finished"
    )


def test_buffers_are_broadcast_on_request_only(lab):
    gaps = []
    for broadcast in (False, True):
        script = lab.script(
            model=call("toys.models.Net", noisy=True), dist__broadcast_buffers=broadcast
        )
        saved = script.run(ranks=2, work=str(broadcast)).checkpoint()
        gaps.append(
            (
                saved["rank_buffers"][1]["body.2.running_mean"]
                - saved["state_dict"]["body.2.running_mean"]
            ).norm()
        )
    assert 0 < gaps[1] < gaps[0]


def test_sync_bn_says_that_it_needs_gpus(lab):
    script = lab.script(
        dist={"sync_bn": True, "backend": "gloo"},
        model=call("toys.models.Net", noisy=True),
    )
    assert "`sync_bn` needs GPUs" in script.run(ranks=2).output


@pytest.mark.both_forms
def test_switches_reach_torch(lab):
    common = {
        "model": call("toys.models.Painter"),
        "data__train": call("toys.data.pictures", masks=True),
        "epochs": 1,
    }
    lab.script(**common, channels_last=True, deterministic=True).run(env=TRACE)
    lab.script(**common, cudnn_benchmark=True, tf32=True).run(env=TRACE, work="other")
    assert read_trace(lab.folder / "trace", "paint")[1:3] == [
        [True, True, False, False],
        [False, False, True, True],
    ]


@pytest.mark.both_forms
@pytest.mark.slow
def test_a_compiled_model_trains_and_saves_bare_keys(lab):
    result = lab.script(
        model=call("toys.models.Compiled"), compile=True, data__drop_last=True
    ).run()
    assert set(result.weights) == {
        "body.0.weight",
        "body.0.bias",
        "head.weight",
        "head.bias",
    }


def test_the_threads_of_dp_get_the_autocast_type():
    """torch's own `parallel_apply` needs GPUs. Like it, this runs a replica in a thread."""

    def in_a_thread(replica):
        with ThreadPoolExecutor() as pool:
            return pool.submit(replica, "cuda").result()

    assert in_a_thread(torch.get_autocast_dtype) == torch.float16
    assert in_a_thread(InBfloat16(torch.get_autocast_dtype)) == torch.bfloat16
