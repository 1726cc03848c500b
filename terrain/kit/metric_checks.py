"""The checks of a metric."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import ModuleType

import numpy as np

from terrain.aliases import Json
from terrain.formatting import first_few
from terrain.kit import activation_cases, metric_cases
from terrain.kit.activation_cases import ActivationCase
from terrain.kit.adapter_attempts import located
from terrain.kit.metric_cases import Case
from terrain.kit.outcomes import Answer, failed, not_checked, passed
from terrain.measure import SPREADS, SYMMETRIES, Metric, Statistic

DRAWS = 48


class _Raised(Exception):
    """The metric raised. The message says on what, and what to change."""


def _cases(metric: Metric) -> ModuleType:
    """Both modules have `random`, `ordinary` and `awkward`."""
    return activation_cases if metric.scope.command == "probe" else metric_cases


def _rows(metric: Metric, case: Case | ActivationCase, advice: str = "", device: str = "cpu") -> list[Json]:
    try:
        return case.rows(metric, device)
    except Exception as error:
        function = getattr(metric.function, "add", metric.function)  # a class has no code of its own
        raise _Raised(f"on {case.name}, {located(error, function)}. {advice}".strip()) from error


def statistics(metric: Metric) -> Answer:
    """It runs on ordinary weights, and yields the statistics that it declares."""
    rows = [row for case in _cases(metric).ordinary(metric.on) for row in _rows(metric, case)]
    if missing := metric.statistics.keys() - {row["statistic"] for row in rows}:
        return failed(
            f"it never yields {first_few(sorted(missing))}. Yield a `Value` for each, or do not declare it"
        )
    if not any("value" in row or "values" in row for row in rows):
        return failed("every value is null on ordinary input. Give each `Value` a finite number")
    return passed(first_few(metric.statistics))


def deterministic(metric: Metric) -> Answer:
    """The same input and seed give the same rows."""
    advice = "`tap.random()`" if metric.scope.command == "probe" else "`w.random()`, and keep no state"
    for case in _cases(metric).ordinary(metric.on):
        if difference := _difference(_rows(metric, case), _rows(metric, case), 0):
            return failed(f"two runs on {case.name} differ in {difference}. Draw from {advice}")
    return passed("two runs give the same rows")


def backends(metric: Metric) -> Answer:
    """NumPy, which a CPU uses, and torch, which a GPU uses, give the same rows."""
    advice = "Compute in float64 with `w.xp`, and bring arrays to NumPy with `w.backend.get`"
    for case in metric_cases.ordinary(metric.on):
        on_torch = _rows(metric, case, f"That is with torch. {advice}", "torch-cpu")
        if difference := _difference(_rows(metric, case), on_torch, 1e-5):
            return failed(f"NumPy and torch differ on {case.name} in {difference}. {advice}")
    return passed("NumPy and torch agree to five digits")


def batching(metric: Metric) -> Answer:
    """The rows do not depend on how the tokens are cut into batches."""
    for case in activation_cases.ordinary(metric.on):
        if difference := _difference(_rows(metric, case), _rows(metric, replace(case, batch_size=7)), 1e-4):
            return failed(
                f"other batches of {case.name} change {difference}. Keep sums, and divide at the end"
            )
    return passed("batches of 7 and of 64 tokens give the same rows")


def memory(metric: Metric) -> Answer:
    """What it keeps does not grow with the number of tokens."""
    cases = (replace(activation_cases.gaussian(tokens, 8), batch_size=500) for tokens in (10_000, 40_000))
    try:
        few, many = (len(pickle.dumps(vars(case.running(metric).tally))) for case in cases)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        return not_checked(f"what it keeps cannot be pickled, and so not weighed ({error})")
    if many > few + 256:
        return failed(f"it keeps {few:,} bytes of 10,000 tokens, and {many:,} of 40,000. Keep running sums")
    return passed(f"it keeps {many:,} bytes, however many tokens there are")


def edges(metric: Metric) -> Answer:
    """Zeros, tiny matrices and the like give numbers or nulls, and no exception."""
    cases = list(_cases(metric).awkward(metric.on))
    for case in cases:
        for device in ("cpu", "torch-cpu"):
            _rows(metric, case, 'Test for this first, and `raise Undefined("why")`', device)
    return passed(f"no exception on {len(cases)} inputs with zeros, NaN or tiny shapes")


def invariance(metric: Metric) -> Answer:
    """Each statistic is unchanged by what it says leaves it unchanged."""
    declared = {
        s: [name for name, about in metric.statistics.items() if s in about.unchanged_by] for s in SYMMETRIES
    }
    if not any(declared.values()):
        return not_checked("no statistic declares `unchanged_by`")
    for case in metric_cases.ordinary(metric.on):
        exact = replace(case, arrays=[array.astype(float) for array in case.arrays])
        before = _rows(metric, exact)
        for symmetry, names in declared.items():
            if not names:
                continue
            after = _rows(metric, replace(exact, change=symmetry))
            if difference := _difference(_measurements(before, names), _measurements(after, names), 1e-5):
                return failed(
                    f"{symmetry} changes {difference}, on {case.name}. Take it out of `unchanged_by`"
                )
    return passed(
        "; ".join(f"{symmetry}: {first_few(names, 3)}" for symmetry, names in declared.items() if names)
    )


def _measurements(rows: list[Json], statistics: list[str]) -> list[Json]:
    """Beside a value, `values` holds details, such as the numbers of the neurons that it counts."""
    kept = []
    for row in rows:
        if row["statistic"] in statistics:
            column = "value" if "value" in row else "values"
            kept.append({"statistic": row["statistic"], column: row.get(column, np.nan)})
    return kept


def chance(metric: Metric) -> Answer:
    """On Gaussian weights, values fall around the stated chance level, with the stated spread."""
    draws, random = defaultdict(list), _cases(metric).random
    for seed in range(DRAWS):
        for row in _rows(metric, random(metric.on, seed)):
            if "value" in row and "chance" in row:
                draws[row["statistic"], "head" in row].append(
                    [row["value"], row["chance"], row.get("chance_sd", 0)]
                )
    if not draws:
        return not_checked("it states no chance level for Gaussian input")
    for (name, _), rows in draws.items():
        if len(rows) > 1 and (problem := _against_chance(metric.statistics[name], *np.array(rows).T)):
            return failed(f"over {DRAWS} draws of {random(metric.on, 0).name}, {name} {problem}")
    return passed(f"{DRAWS} Gaussian draws agree for {first_few(name for name, _ in draws)}")


def _against_chance(statistic: Statistic, *columns: np.ndarray) -> str | None:
    """A gap counts from one simulated spread on, and a stated spread may be out by a factor of two."""
    values, levels, stated = columns
    gaps, level, claimed = values - levels, levels.mean(), stated.mean()
    if statistic.reciprocal:
        gaps *= np.abs(levels / values)
    least = statistic.least_effect * (abs(level) if statistic.relative else 1)
    # A skewed statistic may state its median, and its sd depends on a few draws; so either measure will do.
    spreads = gaps.std(ddof=1), np.subtract(*np.percentile(gaps, [84, 16])) / 2
    if min(abs(gaps.mean()), abs(np.median(gaps))) > max(min(spreads), least / 2, 1e-9):
        return f"is {values.mean():.4g} ± {spreads[0]:.2g}, but its chance level is {level:.4g}. Correct `chance`"
    wrong = claimed < min(spreads) / 2 or claimed > max(spreads) * 2
    if wrong and SPREADS * max(claimed, min(spreads)) > max(least, 1e-9):
        return f"has a spread of {spreads[0]:.2g}, but states {claimed:.2g}. Correct `chance_sd`"
    return None


def _difference(first: list[Json], second: list[Json], tolerance: float) -> str | None:
    if [row["statistic"] for row in first] != [row["statistic"] for row in second]:
        return "which statistics they yield"
    for a, b in zip(first, second, strict=True):
        for column in ("value", "chance", "chance_sd", "values"):
            x, y = (np.asarray(row.get(column, np.nan), float) for row in (a, b))
            if x.shape != y.shape or not np.allclose(x, y, tolerance, tolerance / 1000, equal_nan=True):
                numbers = "" if x.ndim or y.ndim else f": {x:.8g} and {y:.8g}"
                return f"the {column} of {a['statistic']}{numbers}"
    return None


def _checks(metric: Metric) -> list[Callable[[Metric], Answer]]:
    if metric.on == "layer_pairs":
        return [statistics, deterministic, edges, chance]
    if metric.scope.command == "probe":
        return [statistics, deterministic, batching, memory, edges, chance]
    return [statistics, deterministic, backends, edges, invariance, chance]


def check_metric(metric: Metric) -> Iterator[tuple[str, Answer]]:
    blocked = None
    for check in _checks(metric):
        try:
            answer = blocked or check(metric)
        except _Raised as error:
            answer = failed(str(error))
        yield check.__name__, answer
        if answer.status == "failed" and check is statistics:
            blocked = not_checked("mend `statistics` first")
