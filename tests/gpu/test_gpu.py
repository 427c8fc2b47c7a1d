"""The CUDA paths of the committed scripts. This needs pytest and what they import.

SPECGEN_TEST_DEVICE=cpu rehearses it without a GPU, apart from the host syncs.
"""

import json

import pytest
import torch
from launching import (
    DEVICE,
    HAS_CUDA,
    ROOT,
    TORCHRUN,
    launch,
    needs_cuda,
    needs_two,
    train,
)

pytestmark = [pytest.mark.gpu] + [needs_cuda] * (DEVICE == "cuda")


def checkpoint(work):
    return torch.load(work / "latest.pth", "cpu", weights_only=True)


def assert_learnt_in(dtype, work):
    weights = checkpoint(work)["state_dict"]
    assert weights["epsilon"] == torch.finfo(dtype).eps
    assert weights["conv.weight"].dtype == torch.float32
    assert weights["conv.weight"].is_contiguous(memory_format=torch.channels_last)
    assert json.loads((work / "metrics.json").read_text())["top1"] > 0.9


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    work = tmp_path_factory.mktemp("fp16")
    assert f"watched: {DEVICE}, no backend" in train("gpu_fp16", work)
    return work


def test_fp16_and_channels_last_under_dp(unbroken):
    assert_learnt_in(torch.float16, unbroken)
    assert checkpoint(unbroken)["scaler"]["scale"] == 1024


@needs_two
def test_dp_over_two_devices(tmp_path):
    assert "step 20/20" in train("gpu_fp16", tmp_path, "--gpus", "2")
    assert_learnt_in(torch.float16, tmp_path)


@needs_cuda
@needs_two
def test_the_replicas_of_dp_keep_bf16(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "templates")
    from parts.training.data_parallel import InBfloat16, MeanParallel

    model = MeanParallel(InBfloat16(torch.nn.Linear(4, 4).cuda()), [0, 1])
    with torch.autocast("cuda", torch.bfloat16):
        assert model(torch.ones(4, 4, device="cuda")).dtype == torch.bfloat16


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=needs_two)])
def test_bf16_and_compile_over_nccl(tmp_path, ranks):
    launcher = [*TORCHRUN, f"--nproc-per-node={ranks}"]
    output = train("gpu_bf16", tmp_path, launcher=launcher)
    if ranks > 1:  # One process joins no group.
        assert f"watched: {DEVICE}, {'nccl' if HAS_CUDA else 'gloo'}" in output
        assert f"reduced over {ranks}" in output
    assert_learnt_in(torch.bfloat16, tmp_path)
    assert checkpoint(tmp_path)["state_dict"]["compiled"] == 1


@pytest.mark.parametrize("name", ["gpu_fp16", "gpu_full"])
def test_a_deterministic_run_resumes_exactly_in_both_forms(unbroken, tmp_path, name):
    launch(name, tmp_path, STOP_AT="27")
    assert checkpoint(tmp_path)["meta"]["iter"] == (27 if name == "gpu_full" else 20)
    train(name, tmp_path)
    states = [checkpoint(tmp_path), checkpoint(unbroken)]
    states[0]["scaler"].pop("skipped", None)  # Only a full script counts these.
    resumed, whole = (
        [state["state_dict"], state["optimizer"]["state"], state["scaler"]]
        for state in states
    )
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@needs_cuda
@pytest.mark.parametrize("name", ["gpu_fp16", "gpu_bf16", "gpu_full"])
def test_no_host_sync_between_log_lines(tmp_path, name):
    output = train(name, tmp_path, NO_SYNC="11 20")
    assert "sync mode: error" in output
    assert "sync mode: default" in output


@needs_cuda
def test_the_sync_of_a_log_line_is_noticed(tmp_path):
    done = launch("gpu_fp16", tmp_path, NO_SYNC="9 11")
    assert done.returncode == 1
    assert "synchronizing CUDA operation" in done.stdout
