"""One result's part of a report: the answer that every kind opens with, and then what its own kind adds."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypedDict, cast

import terrain
from terrain import Result

from .drawing.views import drawn_views
from .gaps import kind_name
from .parts import Figure, Part, Table

FIRST_FINDINGS, MOST_FINDINGS = 12, 200  # before the figures, and in a folded table after them
CHECKED_KINDS = ("profile", "compare", "check")
CHANCE = (
    "Chance is what random matrices of the same shape or spectrum give; for a probe, random activations or "
    "shuffled pairs. A value is beyond chance if it is more than four standard deviations away, and the gap is "
    "large enough to matter."
)
_FOLDERS = re.compile(r"""(?<![^\s'"(=\[])(?:[A-Za-z]:\\|/)(?=\S)(?:[^/\\'":\n]*[^/\\'":\s][/\\]+)+""")


class Finding(TypedDict):
    kind: str
    tensor: str
    text: str
    model: str | None
    step: int | None


class Model(TypedDict, total=False):
    """What a page uses of a model's record. Other kinds of result than profiles may store less."""

    name: str
    parameters: int
    update: bool
    untrained: bool
    repo: str | None
    revision: str
    adapters: dict[str, str]
    warnings: list[str]
    skipped: dict[str, str]
    tied: dict[str, str]


class Summary(TypedDict, total=False):
    """What a page uses of `terrain.summary`."""

    remarks: list[str]
    findings: list[Finding]
    notices: list[Finding]
    ignored: list[Finding]
    checked: str | None
    models: list[Model]
    unpaired: list[dict[str, str]]
    only: list[str] | None
    failures: dict[str, str]


@dataclass
class Section:
    """`answers` are the verdict and the count of findings. `trouble` says why the page is not whole."""

    label: str
    answers: list[str] = field(default_factory=list)
    alarming: bool = False
    remarks: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    models: list[str] = field(default_factory=list)
    parts: list[Table | Figure] = field(default_factory=list)
    trouble: str | None = None

    def add(self, part: Part) -> None:
        """The first sentence is the answer, unless there is one. An empty table or figure is left out."""
        if isinstance(part, str):
            sentences = self.remarks if self.answers else self.answers
            sentences.append(part)
            return
        content = part.rows if isinstance(part, Table) else part.shown
        if content:
            self.parts.append(part)

    @property
    def figures(self) -> list[Figure]:
        return [part for part in self.parts if isinstance(part, Figure)]


def section(label: str, result: Result) -> Section:
    """A kind that is unknown, or whose plugin fails, spoils only its own section."""
    made, kind = Section(label), result.metadata["command"]
    try:
        _open_with_the_answer(made, result)
        if page := terrain.page_of(kind):
            for part in cast(Iterable[Part], page(result)):
                if isinstance(part, Figure) and kind not in CHECKED_KINDS:
                    # A plugin's faulty panel then fails here, and not with the whole page.
                    drawn_views(part, label)
                made.add(part)
        else:
            made.trouble = f"No plugin draws results of `{kind}`. The CSV report has their rows."
    except Exception as error:
        made.trouble = without_folders(f"This page is not whole: {type(error).__name__}: {error}")
    made.answers = made.answers or [f"A result of `{kind}`"]
    made.cautions += [made.trouble] if made.trouble else []
    made.parts.sort(key=lambda part: isinstance(part, Table) and part.folded)
    return made


def without_folders(message: str) -> str:
    """A library's message may hold an absolute path, and with it the user's name."""
    return _FOLDERS.sub("…/", message)


def _open_with_the_answer(made: Section, result: Result) -> None:
    summary, kind = cast(Summary, terrain.summary(result)), result.metadata["command"]
    findings, remarks = summary["findings"], list(summary["remarks"])
    if result.is_comparison:
        verdicts = [remark for remark in remarks if remark.startswith(("Verdict", "No verdict"))]
        made.answers.append(verdicts[0] if verdicts else "No verdict")
    elif remarks and kind not in CHECKED_KINDS:
        made.answers.append(remarks[0])
    if findings or kind in CHECKED_KINDS or summary.get("checked"):
        made.answers.append(_count_of_findings(summary))
    made.alarming = bool(findings)
    made.remarks = [remark for remark in remarks if remark not in made.answers]
    made.remarks += [checked] if (checked := summary.get("checked")) else []
    made.cautions = [*map(without_folders, _cautions(result, summary))]
    made.models = [_model(model) for model in summary.get("models", ()) if "parameters" in model]
    for title, listed, note in (
        ("Findings", findings, ""),
        ("Notices", summary.get("notices", []), "Healthy models have these too."),
    ):
        made.add(_findings(title, listed, note))
        if len(listed) > FIRST_FINDINGS:
            made.add(_findings(f"{title}: the full list", listed, folded=True))
    made.add(_findings("Findings that were ignored on request", summary.get("ignored", []), folded=True))
    made.add(_left_out(summary))


def _count_of_findings(summary: Summary) -> str:
    if findings := summary["findings"]:
        kinds = ", ".join(f"{kind} ({n})" for kind, n in Counter(f["kind"] for f in findings).most_common())
        return f"{len(findings)} finding{'s' if len(findings) > 1 else ''}: {kinds}"
    if not summary.get("checked"):
        return "Not checked"
    if summary["failures"]:
        return "Not checked in full"
    ignored = len(summary.get("ignored", ()))
    return f"No findings, except {ignored} ignored" if ignored else "No findings"


def _model(model: Model) -> str:
    facts = [f"{model['parameters']:,} parameters" + (" in a low-rank update" if model.get("update") else "")]
    if model.get("untrained"):
        facts.append("freshly initialised, not trained")
    elif model.get("repo"):
        facts.append(f"{model['repo']} at {model.get('revision', '')[:7]}")
    if "adapters" in model:
        facts.append(f"adapter {', '.join(model['adapters'])}" if model["adapters"] else "no adapter matched")
    return f"{model['name']}: {' · '.join(facts)}"


def _cautions(result: Result, summary: Summary) -> Iterator[str]:
    if only := summary.get("only"):
        yield f"Only these weights were measured: {', '.join(map(kind_name, only))}."
    if result.metadata["command"] == "profile":
        checks = {"dead_neurons", "health", "sketch", "spectrum"} - result.metadata["metrics"].keys()
        if checks:
            yield f"Some findings need metrics that were not run: {', '.join(sorted(checks))}."
    for model in summary.get("models", ()):
        yield from model.get("warnings", ())
    for plugin, cause in summary["failures"].items():
        yield f"The {plugin} failed, so its part is missing: {cause}"


def _findings(title: str, findings: Sequence[Finding], note: str = "", folded: bool = False) -> Table:
    """Where there are too many, each kind keeps its share, so that a rare one is not crowded out."""
    kinds = Counter(finding["kind"] for finding in findings)
    most, where = (MOST_FINDINGS, "by --json") if folded else (FIRST_FINDINGS, "at the end of this page")
    share = len(findings) if len(findings) <= most else max(1, most // len(kinds))
    seen: Counter[str] = Counter()
    rows = []
    for finding in findings:
        seen[finding["kind"]] += 1
        if seen[finding["kind"]] <= share:
            whose = f" of {finding['model']}" if finding["model"] else ""
            when = "" if finding["step"] is None else f" at step {finding['step']:,}"
            rows.append([finding["kind"], finding["tensor"] + whose + when, finding["text"]])
    rows += [[kind, f"{n - share} more", f"Listed {where}."] for kind, n in kinds.items() if n > share]
    return Table(title, ["kind", "tensor", "what it means"], rows, 3, note, folded)


def _left_out(summary: Summary) -> Table:
    models, rows = summary.get("models", []), []
    for model in models:
        rows += [[model["name"], key, without_folders(why)] for key, why in model.get("skipped", {}).items()]
        rows += [[model["name"], key, f"tied to {other}"] for key, other in model.get("tied", {}).items()]
    for model, unpaired in zip(models, summary.get("unpaired", ()), strict=False):
        rows += [[model["name"], key, "not paired"] for key in unpaired.values()]
    title = f"Tensors that were not measured ({len(rows)})"
    return Table(title, ["model", "tensor", "why"], rows, words=3, folded=True)
