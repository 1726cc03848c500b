"""What `terrain list` shows."""

from typing import Any

import click

from terrain.cli.screen import console, table, text
from terrain.measure import PROFILE_SCOPES, Metric
from terrain.model.adapter import Adapter
from terrain.registry import Group, Plugin, plugins
from terrain.results.readings import Reading


def plugins_data() -> dict[str, list[dict[str, Any]]]:
    def entry(plugin: Plugin[Any], **facts: str) -> dict[str, Any]:
        return {"name": plugin.name, **facts, "package": f"{plugin.package} {plugin.release}"}

    adapters, metrics, commands = plugins(Adapter), plugins(Metric), plugins(click.Command)
    readings = plugins(Reading)
    groups: list[Group[Any]] = [adapters, metrics, readings, commands]
    return {
        "presets": [
            {
                "name": name,
                "source": "/".join(filter(None, [preset.repo, preset.subfolder])),
                "adapter": p.name,
            }
            for p in adapters.working.values()
            for name, preset in p.value.presets.items()
        ],
        "adapters": [entry(p, model_types=", ".join(p.value.model_types)) for p in adapters.working.values()],
        "metrics": [
            entry(
                p, command="profile" if p.value.on in PROFILE_SCOPES else "compare", measures=p.value.summary
            )
            for p in metrics.working.values()
        ],
        "readings": [entry(p) for p in readings.working.values()],
        "commands": [entry(p) for p in commands.working.values()],
        "broken": [
            {"name": n, "kind": g.noun, "cause": cause} for g in groups for n, cause in g.broken.items()
        ],
    }


def print_plugins(data: dict[str, list[dict[str, Any]]]) -> None:
    screen = console()
    for title, entries in data.items():
        if entries:
            header = [title.capitalize(), *(key.replace("_", " ") for key in list(entries[0])[1:])]
            screen.print(table(header, [list(entry.values()) for entry in entries]), text(""))
