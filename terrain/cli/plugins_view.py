"""What `terrain list` shows."""

from collections.abc import Collection, Iterator

import click

from terrain.aliases import Json
from terrain.checkpoint.plugins import Decoder
from terrain.cli.screen import console, table, text
from terrain.measure import Metric
from terrain.model.adapter import Adapter, presets
from terrain.probing.samples import Reader
from terrain.registry import Fault, Group, Plugin, plugins
from terrain.results.pages import pages
from terrain.results.readings import Reading
from terrain.sources.formats import Format


def plugins_data() -> dict[str, list[Json]]:
    def entry(plugin: Plugin[object], **facts: str) -> Json:
        return {"name": plugin.name, **facts, "package": f"{plugin.package} {plugin.release}"}

    adapters, metrics, commands = plugins(Adapter), plugins(Metric), plugins(click.Command)
    formats, decoders, readings = plugins(Format), plugins(Decoder), plugins(Reading)
    readers = plugins(Reader)
    groups = (formats, decoders, readers, adapters, metrics, readings, pages(), commands)
    faults = [(group.noun, fault) for group in groups for fault in group.faults]
    faults += _shadowed(adapters, commands, core := _core_commands())
    return {
        "presets": [
            {
                "name": name,
                "source": "/".join(filter(None, [preset.repo, preset.subfolder])),
                "adapter": p.name,
            }
            for p in adapters.working.values()
            for name, preset in p.value.presets.items()
            if presets()[name] == preset
        ],
        "formats": [entry(p, suffixes=", ".join(p.value.suffixes)) for p in formats.working.values()],
        "decoders": [entry(p, stage=p.value.stage) for p in decoders.working.values()],
        "readers": [entry(p) for p in readers.working.values()],
        "adapters": [entry(p, model_types=", ".join(p.value.model_types)) for p in adapters.working.values()],
        "metrics": [
            entry(
                p,
                command=p.value.scope.command,
                measures=p.value.summary + ("" if p.value.by_default else " Only if named."),
            )
            for p in metrics.working.values()
        ],
        "readings": [entry(p) for p in readings.working.values()],
        "pages": [entry(p) for p in pages().working.values()],
        "commands": [entry(p) for p in commands.working.values() if p.name not in core],
        "broken": [
            {"name": f.name, "kind": kind, "package": f.package, "cause": f.cause} for kind, f in faults
        ],
    }


def _core_commands() -> Collection[str]:
    context = click.get_current_context(silent=True)
    return getattr(context.find_root().command, "commands", ()) if context else ()


def _shadowed(
    adapters: Group[Adapter], commands: Group[click.Command], core: Collection[str]
) -> Iterator[tuple[str, Fault]]:
    """Commands and presets that load, but whose names lead elsewhere."""
    for command in commands.working.values():
        if command.name in core:
            yield "command", Fault(command.name, command.package, "terrain's own command keeps this name")
    chosen = presets()
    for adapter in adapters.working.values():
        for name, preset in adapter.value.presets.items():
            if chosen[name] != preset:
                cause = f"another adapter's preset of this name leads to {chosen[name].repo}; rename one"
                yield "preset", Fault(name, adapter.package, cause)


def print_plugins(data: dict[str, list[Json]]) -> None:
    screen = console()
    for title, entries in data.items():
        if entries:
            header = [title.capitalize(), *(key.replace("_", " ") for key in list(entries[0])[1:])]
            screen.print(table(header, [list(entry.values()) for entry in entries]), text(""))
