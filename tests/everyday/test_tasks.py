"""The scores of each task against scikit-learn and plain PyTorch, and their losses."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from lab import BASE, assert_same, call, changed, ref
from parts.base.warning import warn_once
from parts.scoring.perplexity import TokenLosses
from parts.scoring.regression import RegressionErrors
from parts.scoring.segmentation import PixelCounts
from parts.scoring.yes_or_no import BinaryScores, MultilabelScores
from parts.training.task_losses import ClassLoss, TokenLoss, fitted_loss, loss_terms
from task_specs import NAMES, TASKS, on_a_table, segmentation, table, text, write_table
from toys import tasks
from toys.faults import read_trace

SEEDS = pytest.mark.parametrize("seed", range(12))


def scored(make, outputs, targets, seed, *more, added=()):
    """In batches of a drawn size, on a drawn number of ranks."""
    draw = np.random.RandomState(seed)
    size, ranks = draw.randint(1, 9), [make() for _ in range(draw.randint(1, 4))]
    for number, batch in enumerate(zip(outputs.split(size), targets.split(size))):
        ranks[number % len(ranks)].add(*batch, *added)
    asked = []
    for scorer in ranks:  # What each rank hands to its first `gather`.
        own = []
        scorer.result(*more, lambda value, own=own: own.append(value) or [value])
        asked.append(own[0])
    answers = iter([asked])
    return ranks[0].result(*more, lambda value: next(answers, [value]))


def noisy_answers(seed, *shape):
    torch.manual_seed(seed)
    truth = torch.rand(shape) < 0.4
    logits = (2 * (torch.randn(shape) + truth - 0.5)).round() / 2  # with ties
    return logits, truth.to(
        [torch.long, torch.float, torch.bool, torch.uint8][seed % 4]
    )


@SEEDS
def test_binary(seed):
    logits, truth = noisy_answers(seed, 41)
    outputs = [logits, logits[:, None], torch.stack([-logits, logits], 1)][seed % 3]
    true, chosen = truth.long().numpy(), (logits > 0).numpy()
    expected = {
        "auroc": reference.roc_auc_score(true, logits),
        "ap": reference.average_precision_score(true, logits),
        "f1": reference.f1_score(true, chosen),
        "accuracy": reference.accuracy_score(true, chosen),
    }
    named = SimpleNamespace(classes=["ill", "well"])
    for label, name in enumerate(named.classes):
        is_own, own = true == label, logits * (2 * label - 1)
        expected[f"AP/{name}"] = reference.average_precision_score(is_own, own)
    expected["f1/ill"] = reference.f1_score(true, chosen, pos_label=0)
    expected["f1/well"] = expected["f1"]
    if truth.dtype == torch.long:
        outputs = torch.cat([outputs, outputs[:3]])
        truth = torch.cat([truth, torch.full([3], -100)])
    found = scored(lambda: BinaryScores(-100), outputs, truth, seed, named)
    assert found == pytest.approx(expected, abs=1e-9)


@SEEDS
@pytest.mark.filterwarnings("ignore")
def test_multilabel(seed):
    logits, truth = noisy_answers(seed, 30, 4)
    truth[:, : seed % 2] = 0
    true, chosen = truth.long().numpy(), (logits > 0).numpy()
    expected = {
        "mAP": reference.average_precision_score(true, logits),
        "macro_f1": reference.f1_score(true, chosen, average="macro"),
        "micro_f1": reference.f1_score(true, chosen, average="micro"),
    }
    for n in range(4):
        expected[f"AP/{n}"] = reference.average_precision_score(
            true[:, n], logits[:, n]
        )
        expected[f"f1/{n}"] = reference.f1_score(true[:, n], chosen[:, n])
    found = scored(lambda: MultilabelScores(-100), logits, truth, seed, None)
    assert found == pytest.approx(expected, abs=1e-9)


@SEEDS
def test_regression(seed):
    torch.manual_seed(seed)
    truth = 1e4 * (seed % 2) + torch.randn(*[(29,), (29, 1), (29, 3)][seed % 3])
    truth = truth * 0 + 2 if seed == 11 else truth
    outputs = (truth + torch.randn_like(truth)).reshape(29, -1)
    pair = truth.double().reshape(29, -1), outputs.double()
    expected = {
        "mae": reference.mean_absolute_error(*pair),
        "rmse": reference.root_mean_squared_error(*pair),
        "r2": reference.r2_score(*pair),
    }
    assert scored(RegressionErrors, outputs, truth, seed) == pytest.approx(
        expected, abs=1e-9
    )


@SEEDS
def test_one_logit_a_pixel(seed):
    logits, truth = noisy_answers(seed, 9, 1, 5, 6)
    truth = truth.long().squeeze(1)
    truth[:, 0] = 255
    pair = truth[:, 1:].flatten(), logits[:, 0, 1:].flatten() > 0
    found = scored(
        lambda: PixelCounts(1 + seed % 2, 255, -100), logits, truth, seed, None
    )
    assert found["mDice"] == pytest.approx(reference.f1_score(*pair, average="macro"))
    assert found["Dice/1"] == pytest.approx(reference.f1_score(*pair))
    assert found["mIoU"] == pytest.approx(
        reference.jaccard_score(*pair, average="macro")
    )


@SEEDS
def test_perplexity_from_logits(seed):
    torch.manual_seed(seed)
    logits, labels = torch.randn(11, 4 + seed % 3, 5), torch.randint(
        5, (11, 4 + seed % 3)
    )
    labels[torch.rand(labels.shape) < 0.4] = -100
    labels[0] = -100
    expected = (
        cross_entropy(logits.double().flatten(0, 1), labels.flatten()).exp().item()
    )
    is_last = seed % 2 == 0
    outputs = logits if is_last else logits.transpose(1, 2)
    model = nn.Identity()
    found = scored(
        lambda: TokenLosses(model, -100, is_last), outputs, labels, seed, added=[()]
    )
    assert found == pytest.approx({"perplexity": expected}, rel=1e-6)


@pytest.mark.parametrize(
    ("scorer", "outputs", "targets", "message"),
    [
        (BinaryScores(-100), torch.zeros(2, 3), [0, 1], "3 logits"),
        (BinaryScores(-100), torch.zeros(2), [1, 2], "0 or 1, but got 2"),
        (BinaryScores(-100), torch.full([2], math.nan), [0, 1], "NaN"),
        (MultilabelScores(-100), torch.zeros(2, 3), [0, 1], "for each class"),
        (MultilabelScores(-100), torch.zeros(1, 2), [[0.1, 0.9]], "0 or 1"),
        (RegressionErrors(), torch.zeros(2, 2), [0.0, 1.0], "cannot pair"),
        (RegressionErrors(), torch.zeros(2), [0.0, math.nan], "not finite"),
        (PixelCounts(3, 255, -100), torch.zeros(1, 1, 1, 2), [[[0, 1]]], "per class"),
    ],
)
def test_a_scorer_refuses_what_it_is_not_made_for(scorer, outputs, targets, message):
    with pytest.raises(ValueError, match=message):
        scorer.add(outputs, torch.tensor(targets))


def test_a_loss_gets_one_target_for_each_output():
    logits, labels = torch.tensor([[1.0], [-2.0], [3.0]]), torch.tensor([1, 0, 255])
    counted = binary_cross_entropy_with_logits(logits[:2, 0], labels[:2].float())
    assert ClassLoss(255)(logits, labels) == pytest.approx(counted)
    two = torch.cat([0 * logits, logits], 1)
    assert ClassLoss(255)(two, labels.float()) == pytest.approx(counted)
    summed = nn.BCEWithLogitsLoss(reduction="sum")
    assert fitted_loss(summed, logits, labels, 255) == pytest.approx(2 * counted)
    assert fitted_loss(nn.MSELoss(), logits, torch.tensor([1, -2, 3])) == 0


HAS_LEARNT = {
    "binary": ("other.auroc", 0.9),
    "multilabel": ("mAP", 0.9),
    "regression": ("r2", 0.8),
    "segmentation": ("mDice", 0.8),
    "detection": ("bbox_mAP", -1),
    "text": ("perplexity", 1),
}


@pytest.mark.both_forms
@pytest.mark.parametrize("task", TASKS)
def test_a_task_trains_and_its_test_repeats_its_scores(lab, task):
    metric, least = HAS_LEARNT[task]
    script = lab.script(TASKS[task](lab), epochs=12 if least > 0 else 2)
    result = script.run()
    assert result.metrics[metric] > least
    other = lab.script(TASKS[task](lab), data__val_batch_size=1)
    tested = other.run("--test", "work/latest.pth", ranks=2)
    assert tested.test_metrics == pytest.approx(result.metrics, rel=1e-5, abs=1e-6)


@pytest.mark.both_forms
def test_a_validation_table_that_lacks_a_class_keeps_trainings_labels(lab):
    spec = on_a_table(lab, "colour", 3, "accuracy")
    rows = write_table(lab.folder, "val.csv", seed=1)
    kept = [f"{r['image']};{r['colour'].upper()}" for r in rows if r["colour"] == "red"]
    lab.write("val.csv", "\n".join(["Image;Colour", *kept]))
    script = lab.script(spec, data__val=table("colour", "val.csv"), epochs=10)
    result = script.run()
    assert result.checkpoint()["meta"]["CLASSES"] == NAMES
    assert result.metrics["top1"] > 0.7
    assert script.run("--test", "work/latest.pth").test_metrics == result.metrics


@pytest.mark.both_forms
def test_named_terms_are_summed_and_logged(lab):
    result = lab.script(segmentation(lab)).run()
    for record in result.records(None):
        assert record["loss"] == pytest.approx(record["entropy"] + record["size"])


@pytest.mark.both_forms
@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("changes", "ranks"),
    [
        ({}, 2),
        ({"dist": "none", "bf16": True, "accumulate": 2}, 1),
        ({"dist": "dp", "gpus": 2, "hooks": ["ema"]}, 1),
    ],
)
def test_recomputing_changes_no_weight_and_no_buffer(lab, changes, ranks):
    spec, passes, weights = changed(segmentation(lab), changes), [], []
    for classes in (None, "Block"):
        trace = lab.new_file("trace")
        script = lab.script(spec, activation_checkpointing=classes)
        weights.append(
            script.run(ranks=ranks, work=f"{classes}", env={"TRACE": trace}).weights
        )
        passes.append(read_trace(trace, "block").count([1]))
    assert passes[1] == 2 * passes[0] > 0
    assert_same(*weights)


def direct_perplexity(weights):
    model = tasks.tiny_gpt().double().eval()
    model.load_state_dict(weights)
    losses = [
        cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
        for tokens in tasks.Texts(seed=1)
    ]
    return torch.cat(losses).mean().exp().item()


SUPERVISED = {
    "forward": None,
    "loss": ref("toys.tasks.next_token_loss"),
    "select": {
        "inputs": ["input_ids", "attention_mask"],
        "targets": "labels",
        "output": "logits",
    },
}


@pytest.mark.slow
@pytest.mark.both_forms
@pytest.mark.parametrize("changes", [{}, SUPERVISED], ids=["loss_dict", "supervised"])
def test_a_real_language_models_perplexity_and_its_logits_on_request(lab, changes):
    held_out = call("toys.tasks.Texts", seed=1)
    spec = changed(text(lab), changes | {"data__val": held_out, "data__test": held_out})
    spec |= {
        "model": call("toys.tasks.tiny_gpt"),
        "activation_checkpointing": "GPT2Block",
    }
    result = lab.script(spec).run()
    expected = direct_perplexity(result.weights)
    assert result.metrics["perplexity"] == pytest.approx(expected, rel=1e-6)
    lab.script(spec).run("--test", "work/latest.pth")
    assert not list(result.folder.glob("test/[ap]*"))
    lab.script(spec, eval__save_predictions=True).run("--test", "work/latest.pth")
    entries = json.loads((result.folder / "test/predictions.json").read_text())
    assert np.load(result.folder / "test" / entries[13]["file"]).shape[1] == 7


def test_a_loss_on_probabilities_is_refused(lab):
    assert "scores logits" in lab.error(
        TASKS["binary"](lab), loss=call("torch.nn.BCELoss")
    )


def test_no_term_is_left_out_or_added_twice_in_silence():
    term = torch.tensor(2.0, requires_grad=True)
    assert loss_terms({"a_loss": term, "b_loss": term, "acc": 0.5})["loss"] == 4
    assert loss_terms({"loss": 3 * term, "ce": term})["loss"] == 6
    for name in ("ce", "total_loss"):
        with pytest.raises(ValueError, match=f"`{name}` is a term"):
            loss_terms({name: term, "reg_loss": term})


def test_one_logit_takes_the_positive_share_of_mixed_labels():
    logits, shares = torch.tensor([[0.3], [-1], [2]]), torch.tensor([0.2, 1, 0.6])
    both, criterion = torch.stack([1 - shares, shares], 1), torch.nn.BCEWithLogitsLoss()
    expected = criterion(logits[:, 0], shares)
    assert ClassLoss()(logits, both) == pytest.approx(expected)
    assert fitted_loss(criterion, logits, both) == expected


def test_a_sigmoid_before_miou_is_named(caplog):
    warn_once.cache_clear()
    PixelCounts(1, 255, -100).add(torch.full((1, 1, 2, 2), 0.1), torch.zeros(1, 2, 2))
    assert "must not end in a sigmoid" in caplog.text


@pytest.mark.both_forms
def test_tokens_need_no_loss_in_the_spec(lab):
    logits, labels = torch.randn(2, 3, 5), torch.randint(5, (2, 3))
    assert TokenLoss()(logits, labels) == pytest.approx(TokenLoss()(logits.mT, labels))
    letters = call("toys.tasks.next_letters")
    changes = {"model": call("torch.nn.Embedding", num_embeddings=7, embedding_dim=7)}
    changes |= {"data__train": letters, "data__val": letters}
    spec = changed(BASE, changes | {"eval": ["perplexity", "loss"]})
    found = lab.script(spec).run().metrics
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))


@pytest.mark.both_forms
def test_faults_across_tables_stop_the_run_before_a_step(lab):
    spec = on_a_table(lab, "red", 1, "binary")
    header, *rows = (lab.folder / "labels.csv").read_text().splitlines()
    lab.write("first.csv", "\n".join([header, *rows[:14]]))
    lab.write("second.csv", "\n".join([header, *rows[10:]]))
    sets = {
        "data__train": table("red", "first.csv"),
        "data__val": table("red", "second.csv"),
    }
    assert (
        "4 of the 14 images of data.val"
        in lab.script(changed(spec, sets)).fail().output
    )
    result = lab.script(on_a_table(lab, "patient", 1, "binary")).fail()
    assert "takes 0 and 1, but data.train has the labels [0, 1, 2" in result.output


def test_joined_tables_are_numbered_alike_before_they_are_split(lab):
    spec = on_a_table(lab, "tags", 3, "multilabel", separator="|")
    write_table(lab.folder, "more.csv", size=1, seed=1)
    parts = [table("tags", name, separator="|") for name in ("labels.csv", "more.csv")]
    assert "AP/blue" in lab.script(changed(spec, {"data__train": parts})).run().metrics
