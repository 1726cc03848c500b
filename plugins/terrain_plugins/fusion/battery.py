"""The paper's five experiments, each reported under the headline protocol, the paper's, and its control."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from terrain import Json
from terrain_plugins.data.pairs import shuffled

from .evaluation import DIRECTIONS, Report, evaluate, protocols
from .features import Features
from .models.base import Shape
from .recipes import PaperRecipe, fit

SEEDS = range(5)
DEPTHS = (1, 2, 4)
DATA_SHARES = (1 / 30, 1 / 12, 1 / 6, 1 / 3, 1.0)


@dataclass(frozen=True)
class Run:
    """One training of a recipe, on a `share` of the images."""

    recipe: PaperRecipe
    seed: int = 0
    share: float = 1.0


def plan(recipe: PaperRecipe) -> dict[Run, list[tuple[str, str]]]:
    """Each training with the (experiment, variant) pairs that it serves: the plain one is in all five."""
    plain = Run(recipe)
    losses = {
        "all": recipe,
        "no pentachoron": replace(recipe, pentachoron_weight=0.0),
        "no procrustes": replace(recipe, procrustes_weight=0.0),
        "contrastive only": replace(recipe, pentachoron_weight=0.0, procrustes_weight=0.0),
    }
    experiments = {
        "seeds": {str(seed): replace(plain, seed=seed) for seed in SEEDS},
        "losses": {name: Run(variant) for name, variant in losses.items()},
        "depth": {str(layers): Run(replace(recipe, layers=layers)) for layers in DEPTHS},
        "scale": {f"{share:.0%}": replace(plain, share=share) for share in DATA_SHARES},
        "transfer": {"second set": plain},
    }
    runs: dict[Run, list[tuple[str, str]]] = {}
    for experiment, variants in experiments.items():
        for variant, run in variants.items():
            runs.setdefault(run, []).append((experiment, variant))
    return runs


@dataclass(frozen=True)
class Battery:
    train: Features
    test: Features
    second: Features
    text: Shape
    vision: Shape

    def rows(self, name: str, run: Run, uses: list[tuple[str, str]]) -> Iterator[Json]:
        examples = shuffled(self.train.examples, seed=0)
        data = self.train.subset(examples[: max(2, round(run.share * len(examples)))])
        model = fit(run.recipe, data, self.text, self.vision, run.seed)
        on_test = evaluate(model, self.test, paper_protocol=True)
        facts = {
            "model": name,
            "seed": run.seed,
            "training_images": len(data.images),
            "training_pairs": len(data.text),
        }
        for experiment, variant in uses:
            report = on_test
            if experiment == "transfer":
                report = evaluate(model, self.second, paper_protocol=True)
            for protocol, measured in protocols(report).items():
                for row in _measurements(measured):
                    yield facts | {"experiment": experiment, "variant": variant, "protocol": protocol} | row


def _measurements(report: Report) -> Iterator[Json]:
    for direction in DIRECTIONS:
        figures = report[direction]
        for statistic in (*figures["chance"], "median_rank"):
            value, chance = figures[statistic], figures["chance"].get(statistic)
            yield {
                "metric": direction,
                "statistic": statistic,
                "value": value,
                "chance": chance,
                "pool": figures["pool"],
            }
    for side, geometry in report["pentachoron"].items():
        if geometry:
            for statistic, chance in (("cv", "chance"), ("equivalent_dimension", "dimension")):
                yield {
                    "metric": f"{side}_pentachoron",
                    "statistic": statistic,
                    "value": geometry[statistic],
                    "chance": float(geometry[chance]),
                }
