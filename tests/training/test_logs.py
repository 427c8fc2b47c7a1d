import json
import os
import pty
import subprocess
import sys
import zipfile

import pytest

from lab import VAL, call, environment

EVAL = {"data__val": VAL, "eval": "accuracy"}


def test_lines_have_mmcvs_fields_at_full_precision(lab):
    result = lab.script(**EVAL, log="4 iters", grad_clip=1, optimizer__lr=4e-7).run()
    places = [
        (r["mode"], r["epoch"], r["iter"], r["step"]) for r in result.records(None)
    ]
    assert places == [
        ("train", 1, 4, 4),
        ("train", 1, 6, 6),
        ("val", 1, 6, 6),
        ("train", 2, 4, 10),
        ("train", 2, 6, 12),
        ("val", 2, 6, 12),
    ]
    first = result.records()[0]
    assert first["lr"] == 4e-7 and first["momentum"] == 0.9 and first["grad_norm"] > 0
    assert first["time"] > first["data_time"] > 0
    assert (result.folder / "train.log").read_text() == result.output
    assert " eta " in result.output
    assert result.evaluation_log.count("top1") == 2 and "\r" not in result.output


def test_a_line_is_the_mean_over_samples_and_ranks(lab):
    single = lab.script(log="1 iter", data__batch_size=8, epochs=1).run().column("loss")
    pooled = lab.script(log="1 epoch", epochs=1).run(ranks=2, work="two").column("loss")
    assert pooled == pytest.approx(
        [(8 * single[0] + 8 * single[1] + 6 * single[2]) / 22]
    )


def test_ranks_may_log_different_names(lab):
    record = (
        lab.script(forward=call("toys.models.process_by_rank", _partial_=True))
        .run(ranks=2)
        .records()[0]
    )
    assert (record["only_on_0"], record["only_on_1"]) == (0, 1)


def test_the_level_quietens_the_console_only(lab):
    result = lab.script(**EVAL, log__level="warning").run()
    assert (
        result.output == ""
        and len(result.records(None)) == 4
        and ("top1" in result.evaluation_log)
    )


def test_a_terminal_gets_a_progress_bar(lab):
    reader, terminal = pty.openpty()
    argv = [sys.executable, *lab.script().argv([], "work")]
    process = subprocess.Popen(
        argv,
        stdout=terminal,
        stderr=terminal,
        env=environment(TQDM_NCOLS=80, TQDM_NROWS=20),
    )
    assert process.wait() == 0
    assert b"| 12/12 [" in os.read(reader, 100_000)
    os.close(reader)
    os.close(terminal)


def interrupted_run(lab, tracker):
    """Killed after logging past its checkpoint, and then run to its end."""
    script = lab.script(**EVAL, log={"every": "2 iters", "to": [tracker]})
    script.fail(
        env=(
            {"TRIP": "step 11 SIGKILL"}
            if tracker != "wandb"
            else {"TRIP": "step 11 raise"}
        )
    )
    result = script.run()
    return result, [(r["step"], pytest.approx(r["loss"])) for r in result.records()]


@pytest.mark.slow
def test_tensorboard(lab):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata

    result, expected = interrupted_run(lab, "tensorboard")
    events = EventAccumulator(str(result.folder / "tensorboard")).Reload()
    assert [
        (event.step, event.value) for event in events.Scalars("train/loss")
    ] == expected
    assert events.Scalars("val/top1")[-1].value == pytest.approx(result.metrics["top1"])
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    flags = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (flags["seed"].number_value, flags["device"].string_value) == (0, "auto")


@pytest.mark.slow
def test_mlflow(lab, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(lab.folder)
    from mlflow import MlflowClient

    result, expected = interrupted_run(lab, "mlflow")
    client = MlflowClient(f"sqlite:///{result.folder}/mlflow.db")
    (run,) = client.search_runs(["0"])
    assert {"seed": "0", "device": "auto"}.items() <= run.data.params.items()
    assert (
        sorted(
            (m.step, m.value)
            for m in client.get_metric_history(run.info.run_id, "train/loss")
        )
        == expected
    )
    assert (run.info.status, run.data.metrics["val/top1"]) == (
        "FINISHED",
        result.metrics["top1"],
    )


def wandb_records(path):
    """Those of a run file: LevelDB's log format, holding protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if (left := -position % 32768) and left < 7:
            position += left
        size, kind = (
            int.from_bytes(content[position + 4 : position + 6], "little"),
            content[position + 6],
        )
        pending, position = (
            pending + content[position + 7 :][:size],
            position + 7 + size,
        )
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(pending)
            pending = b""


def wandb_values(items):
    return {
        item.key or ".".join(item.nested_key): json.loads(item.value_json)
        for item in items
    }


@pytest.mark.slow
def test_wandb(lab):
    result, expected = interrupted_run(lab, "wandb")
    files = sorted(result.folder.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    history = [wandb_values(record.history.item) for record in records]
    rows = {}
    for row in filter(None, history):
        rows.setdefault(row["step"], {}).update(row)
    flags = wandb_values(item for record in records for item in record.config.update)
    assert {"seed": 0, "device": "auto"}.items() <= flags.items()
    assert len({file.name for file in files}) == 1
    assert [(step, row["train/loss"]) for step, row in sorted(rows.items())] == expected
    assert rows[12]["val/top1"] == result.metrics["top1"]


@pytest.mark.slow
def test_mmdets_analyze_logs_reads_the_json_log(lab):
    download = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--quiet",
        "--no-deps",
        "mmdet==2.28.2",
    ]
    subprocess.run(download, cwd=lab.folder, check=True)
    with zipfile.ZipFile(next(lab.folder.glob("mmdet-*.whl"))) as wheel:
        tool = lab.write(
            "analyze.py", wheel.read("mmdet/.mim/tools/analysis_tools/analyze_logs.py")
        )
    metric = {"type": call("toys.hooks.Scripted", scores=[0.1, 0.2, 0.3], name="mAP")}
    script = lab.script(
        data__val=VAL,
        eval=metric,
        workflow=[["train", 1], ["val", 1]],
        epochs=3,
        log="4 iters",
    )
    log = script.run().folder / "train.log.json"
    plot = [
        "plot_curve",
        log,
        "--keys",
        "loss",
        "mAP",
        "--backend",
        "agg",
        "--out",
        lab.folder / "curves.png",
    ]
    for arguments, words in (
        (["cal_train_time", log], "average iter time"),
        (plot, "save curve"),
    ):
        assert words in subprocess.check_output(
            [sys.executable, tool, *arguments], text=True
        )
