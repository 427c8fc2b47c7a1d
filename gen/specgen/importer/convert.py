"""From a config to the text of a spec that is known to be valid."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specgen.basis.traits import Traits
from specgen.checks.experiment import load_experiment
from specgen.checks.plain_keys import obstacles
from specgen.importer import hooks, loaders, optimizers, running, schedules
from specgen.importer.draft import Draft, Section, brief
from specgen.importer.engine_evaluation import carry_engine_evaluation
from specgen.importer.folder_defaults import Unfilled, read_with_defaults
from specgen.importer.layout import spec_text
from specgen.importer.mmcv_evaluation import carry_mmcv_evaluation
from specgen.importer.plain_losses import carry_training
from specgen.importer.projects import (
    Choices,
    Project,
    carry_model,
    carry_torch,
    name_the_guess,
    tell_project,
)
from specgen.importer.testing import carry_test, only_tests
from specgen.language.diagnostics import Problem, SpecError, listing

ENGINE_KEYS = (
    "optim_wrapper",
    "train_dataloader",
    "param_scheduler",
    "default_hooks",
    "test_dataloader",
)
# Settings of the machine or of tools other than training.
UNRELATED = "opencv_num_threads mp_start_method launcher device default_scope log_processor vis_backends test_cfg tta_model tta_pipeline default_setting"
# A config's other names are mostly variables. These sound like a project's settings.
SOUNDS_LIKE_TRAINING = re.compile(
    r"hook|_config$|_wrapper|precise_bn|omnisource|sync_?bn|early_stop|(^|_)(ema|swa|amp|apex|optim\w*|sampler|clip_grad|grad_clip|accumulat\w*|freeze)(_|$)"
)


class NotForTraining(SpecError):
    """A fragment, which neither trains nor tests."""


@dataclass(frozen=True)
class Imported:
    text: str
    todos: list[str]


def carry_mmcv(config: Section, project: Project, draft: Draft) -> None:
    original = dict(config.rest)
    runner = config.section("runner")
    running.carry_length(runner, config, draft)
    draft.finish(draft.unit, runner, "meta")
    carry_model(config, project, draft)
    loaders.carry_mmcv_data(config, project, draft)
    running.carry_workflow(config, draft)
    optimizers.carry_mmcv_optimizers(config, project, draft)
    for kind in ("lr", "momentum"):
        schedules.carry_policy(config.section(f"{kind}_config"), kind, draft)
    carry_mmcv_evaluation(config, original, project, draft)
    if "workflow" in draft.spec and not project.choices.dataset:
        draft.todo(
            "workflow",
            "a `val` phase and the evaluation share `data.val`, so its pipeline must also give labels",
        )
    by_epoch = draft.unit == "epochs"
    hooks.carry_checkpoints(config.section("checkpoint_config"), by_epoch, draft)
    log = config.section("log_config")
    hooks.carry_log(config, log.take("interval"), draft)
    for hook in log.sections("hooks"):
        hooks.carry_tracker(hook, draft)
    draft.finish("log", log, "by_epoch ignore_last reset_flag")
    hooks.carry_visuals(config.section("visual_config"), draft)
    running.carry_devices(config, config.section("dist_params"), draft)
    running.carry_randomness(config, config, draft)


def carry_engine(config: Section, project: Project, draft: Draft) -> None:
    model = config.rest["model"]
    loop = config.section("train_cfg")
    running.carry_length(loop, config, draft)
    carry_model(config, project, draft)
    loaders.carry_engine_data(config, project, draft)
    optimizers.carry_wrapper(config, project, draft)
    schedules.carry_phases(config, draft)
    defaults = config.section("default_hooks")
    checkpoint = Section(
        "default_hooks.checkpoint", defaults.take("checkpoint", {"interval": 1})
    )
    carry_engine_evaluation(config, loop, checkpoint, model, project, draft)
    draft.finish(draft.unit, loop)
    hooks.carry_checkpoints(checkpoint, True, draft)
    hooks.carry_log(config, defaults.section("logger").take("interval", 10), draft)
    for backend in config.section("visualizer").sections("vis_backends"):
        hooks.carry_tracker(backend, draft)
    for name in [name for name, hook in defaults.rest.items() if hook]:
        hooks.carry_hook(defaults.section(name), project, draft)
    environment = config.section("env_cfg")
    randomness = config.section("randomness")
    running.carry_devices(config, environment.section("dist_cfg"), draft)
    running.carry_strategy(config, draft)
    running.carry_randomness(randomness, environment, draft)
    draft.finish("seed", randomness, "diff_rank_seed")
    running.carry_compile(config, draft)
    if config.take("optimizer_config"):
        draft.note("optimizer", "mmengine never read `optimizer_config`.")


def parts_of(value: Any) -> Iterator[Any]:
    inner = value.values() if isinstance(value, Mapping) else value
    if isinstance(value, (Mapping, list, tuple)):
        for part in inner:
            yield part
            yield from parts_of(part)


def name_the_rest(config: Section, original: Mapping[str, Any], draft: Draft) -> None:
    """A name whose value turns up inside a setting was only a variable."""
    config.take_all(UNRELATED.split())
    used = [value for key, value in original.items() if key not in config.rest]
    parts = [part for value in used for part in parts_of(value)]
    inside = set(map(repr, parts))
    keyed = [part for part in parts if isinstance(part, Mapping)]
    unread = []
    for name, value in config.rest.items():
        is_switch = value is True and SOUNDS_LIKE_TRAINING.search(name)
        if not value or (repr(value) in inside and not is_switch) or callable(value):
            continue
        if SOUNDS_LIKE_TRAINING.search(name):
            draft.todo("hooks", f"`{name} = {brief(value)}` has no counterpart")
        elif isinstance(value, Mapping):  # It may have been spread with `**`.
            if all(value.keys() - part.keys() for part in keyed):
                unread.append(name)
        elif not (isinstance(value, str) and any(value in text for text in inside)):
            unread.append(name)
    if unread:
        draft.note("", f"Taken for variables, and left out: {listing(unread)}.")


def name_random_sizes(config: Mapping[str, Any], draft: Draft) -> None:
    parts = (part for part in parts_of([config["model"]]) if isinstance(part, Mapping))
    kinds = {str(part.get("type")).rpartition(".")[2] for part in parts}
    is_mmdet_2 = "YOLOX" in kinds and "data_preprocessor" not in config["model"]
    if is_mmdet_2 or "BatchSyncRandomResize" in kinds:
        draft.note(
            "model",
            "The model draws a random input size now and then, and keeps it outside of "
            "its weights. So a resumed run trains on, but not bit for bit as an unbroken one.",
        )


def make_draft(config: Mapping[str, Any], choices: Choices) -> Draft:
    has_optimizer = any(
        config.get(k) for k in ("optimizer", "optimizers", "optim_wrapper")
    )
    is_engine = any(key in config for key in ENGINE_KEYS) and not (
        "data" in config and not config.get("optim_wrapper")
    )
    has_data = config.get("train_dataloader" if is_engine else "data")
    parts = {
        "model": config.get("model"),
        "optimizer": has_optimizer,
        "training data": has_data,
    }
    tests = only_tests(config, is_engine)
    if (missing := [name for name, part in parts.items() if not part]) and not tests:
        raise NotForTraining(
            Problem(f"the config trains nothing: it has no {' and no '.join(missing)}")
        )
    rest = Section("", config)
    draft = Draft()
    project = tell_project(config, is_engine, choices)
    name_the_guess(config, project, draft)
    if tests:
        carry_test(rest, project, draft)
        carry_torch(project, draft)
        return draft
    (carry_engine if is_engine else carry_mmcv)(rest, project, draft)
    carry_training(config, project, draft)
    optimizers.carry_lr_scaling(rest, draft)
    for hook in rest.sections("custom_hooks"):
        hooks.carry_hook(hook, project, draft)
    running.carry_start(rest, is_engine, draft)
    carry_torch(project, draft)
    name_random_sizes(config, draft)
    name_the_rest(rest, config, draft)
    return draft


def convert(
    config: Mapping[str, Any], source: str, spec: Path, choices: Choices
) -> Imported:
    """`spec` is where the text will go. Nothing is read or written."""
    try:
        draft = make_draft(config, choices)
    except (TypeError, ValueError, AttributeError, LookupError) as error:
        message = (
            f"a setting has a form that OpenMMLab's runners do not take: {error!r}"
        )
        raise SpecError(Problem(message)) from error
    text = spec_text(draft, source)
    try:
        experiment = load_experiment(spec, lambda *_: text)
    except SpecError as error:
        message = "the config's values give an invalid spec, which was not written"
        raise SpecError(Problem(message), *error.problems) from None
    if not obstacles(Traits(experiment.spec)):
        draft.spec["script"] = "plain"
        text = spec_text(draft, source)
    todos = [remark.text for remark in draft.remarks if remark.is_todo]
    return Imported(text, list(dict.fromkeys(todos)))


def import_config(config: Path, spec: Path, choices: Choices) -> Imported:
    try:
        entries, defaults = read_with_defaults(config)
    except Unfilled as error:
        is_shared = config.stem == "default"  # The files below it may define the name.
        raise (NotForTraining if is_shared else SpecError)(*error.problems) from None
    under = f", over the defaults of {defaults} of its folders" if defaults else ""
    return convert(entries, config.name + under, spec, choices)
