"""Words for groups of runs: what tells them apart, and what is doubtful in one."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from specgen.language.diagnostics import listing
from specgen.runs.differences import between_experiments, follows_from_over, varies
from specgen.runs.grouping import Group, as_key, differing
from specgen.runs.settings import CODE_KEYS, settings_of, vars_of
from specgen.runs.spec_settings import is_of_data


def value_text(value: Any) -> str:
    """Text is quoted only where it could not be read otherwise."""
    is_text = isinstance(value, str)
    if is_text and value and value.isprintable() and value == value.strip():
        return str(value)
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def labels_of(groups: Sequence[Group]) -> list[str]:
    """For each group, what tells it from the others."""
    names = differing(groups)
    has_several = len({g.name for g in groups}) > 1
    labels = []
    for group in groups:
        words = [value_text(group.name)] if has_several else []
        words += [
            f"{n}={value_text(group.values[n])}" for n in names if n in group.values
        ]
        labels.append(", ".join(words) or value_text(group.name))
    return labels


def doubts_about(group: Group, label: str) -> Iterator[str]:
    """What speaks against reading the group as one setting with several seeds."""
    changed = [
        words
        for key, words in CODE_KEYS.items()
        if len({run.code(key) for run in group.runs}) > 1
    ]
    if changed:
        yield f"the runs of `{label}` differ in code: {', '.join(changed)}"
    if not changed:
        for run in group.runs:
            if changed := [w for key, w in CODE_KEYS.items() if len(run.code(key)) > 1]:
                yield f"the code changed between the starts of `{label}`: {', '.join(changed)}"
                break
    for name in filter(is_of_data, group.runs[0].spec_settings):
        values = [run.spec_settings.get(name) for run in group.runs]
        if varies(values) and not follows_from_over(name, group.runs):
            yield f"the runs of `{label}` differ in the {name}"
    tests = (s for run in group.runs if run.tested for s in run.job.starts[-1:])
    averaged = dict.fromkeys(group.runs[0].over)
    if len({as_key(vars_of(start) | averaged) for start in tests}) > 1:
        yield f"the runs of `{label}` were tested with different flags"
    for run in (run for run in group.runs if len(run.starts) > 1):
        earlier = [settings_of(start) for start in run.starts[:-1]]
        for name, value in settings_of(run.starts[-1]).items():
            if others := [
                own[name] for own in earlier if own.get(name, value) != value
            ]:
                was = value_text(others[-1])
                now = value_text(value)
                yield f"`{run.path}` was started with {name}={was}, and later with {now}"


def unequal_repetitions(groups: Sequence[Group]) -> Iterator[str]:
    """A mean over other folds, or over one fold twice, does not compare."""
    held = [
        Counter(value_text(r.averaged_values)[1:-1] for r in g.runs) for g in groups
    ]
    everywhere = {values for own in held for values in own}
    for group, own, label in zip(groups, held, labels_of(groups), strict=True):
        over = ", ".join(group.runs[0].over)
        if lacking := sorted(everywhere - own.keys()):
            yield f"`{label}` has no run with {over} = {' or '.join(lacking)}"
        elif len(set(own.values())) > 1:
            yield f"`{label}` has more runs for some values of {over} than for others"


def unshown_differences(groups: Sequence[Group]) -> Iterator[str]:
    names = between_experiments([run for group in groups for run in group.runs])
    shown = differing(groups)
    if len({group.runs[0].is_plain for group in groups if group.values}) > 1:
        yield "the settings of plain and of full scripts are not compared with each other"
    if names := [name for name in names if name not in shown]:
        hint = "`specgen diff` of two work folders has the values"
        yield f"the experiments also differ in {listing(names)}; {hint}"


def doubts_about_tests(groups: Sequence[Group]) -> Iterator[str]:
    """What speaks against comparing the groups' tests."""
    runs = [run for group in groups for run in group.runs if run.tested]
    for run in runs:
        if run.folder.has_trained_since_its_test:
            yield f"`{run.path}` has trained on since it was tested"
    columns = differing(groups)
    seen = dict[tuple[str, str], set[str]]()
    for group in groups:
        if runs:
            for start in group.runs[0].job.starts[-1:]:
                for name, value in vars_of(start).items():
                    seen.setdefault((group.name, name), set()).add(json.dumps(value))
    unequal = {name for (_, name), values in seen.items() if len(values) > 1}
    for name in sorted(unequal.difference(columns, *(run.over for run in runs))):
        yield f"the rows were tested with different values of `{name}`"
