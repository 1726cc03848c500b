"""Measure one model."""

from typing import Any

from terrain.api.jobs import Job, run_jobs, stored_unless_in_memory
from terrain.api.options import Options
from terrain.errors import TerrainError
from terrain.measure import PROFILE_SCOPES
from terrain.results.result import Result
from terrain.run.planning import profile_tasks
from terrain.run.tasks import ProfileTask


def profile(model: Any, *, name: str | None = None, untrained: bool = False, **options: Any) -> Result:
    """Measure a preset, Hub id, path, `torch.nn.Module` or state dict, and store the result.

    The keyword arguments are the command's options: `metrics`, `only`, `device`, `out`, `force` and so on.
    With `untrained`, the same architecture is measured as its library initialises it.
    """
    run = Options(**options)
    metrics = run.choose_metrics(PROFILE_SCOPES, "profile")
    loaded = run.load(model, name, untrained)
    loaded.require_values()
    kinds = run.kinds()
    sites = [site for site in loaded.layout.sites if site.kind in kinds]
    if not sites:
        present = ", ".join(sorted({site.kind for site in loaded.layout.sites}))
        raise TerrainError(f"{loaded.name} has no {' or '.join(kinds)} weights; it has: {present}")
    job = Job(loaded.name, [loaded], {"command": "profile", **run.record(metrics)})
    run = stored_unless_in_memory(run, options, [loaded])

    def plan(_: object) -> list[ProfileTask]:
        return profile_tasks(loaded.name, sites, metrics, run.seed, run.parallel())

    return run_jobs([job], plan, run, loaded.name)[0]
