"""Hold what terrain makes of a model against the library's own module."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from terrain import registry
from terrain.checkpoint.opening import open_memory, open_source
from terrain.checkpoint.tensors import Checkpoint
from terrain.errors import TerrainError
from terrain.kit import agreement
from terrain.kit.forward_trace import Trace, build_plain, run
from terrain.kit.sample_models import quietly
from terrain.kit.shrinking import shrink
from terrain.kit.wiring import wiring
from terrain.model.adapter import Adapter
from terrain.model.building import build
from terrain.model.layout import describe
from terrain.sources.names import resolve

HEAD_COUNTS = "num_heads", "num_attention_heads", "n_heads", "n_head", "heads"


@dataclass
class Evidence:
    """A small model as saved and as held in memory, with its run; and the full-size one, which has no values."""

    saved: Checkpoint
    live: Checkpoint
    trace: Trace
    full: Checkpoint
    heads: dict[str, int]  # that the modules of the full-size model state


@dataclass
class Judgement:
    """`faults` has what terrain states and the module contradicts, and `doubts` what the run does not show."""

    attends: bool = False
    blocks: int = 0
    wired: int = 0  # the blocks whose norms are known
    missed: int = 0  # the module's softmax attentions that are no block
    faults: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    adapters: list[str] = field(default_factory=list)

    @property
    def supported(self):
        return self.blocks > 0 and not self.faults and not self.doubts


def sweep(config):
    """Raises a TerrainError if the library cannot build the model small."""
    with TemporaryDirectory() as folder, quietly():
        return judge(gather(config, build_plain(shrink(config)), Path(folder)))


def gather(config, model, folder):
    try:
        model.save_pretrained(folder)
    except (ValueError, RuntimeError, TypeError) as error:
        raise TerrainError(f"its library cannot save it ({error})") from error
    full = build(config, device="meta")
    stated = (
        (name, getattr(module, key, None))
        for name, module in full.named_modules()
        for key in HEAD_COUNTS[::-1]
    )
    heads = {name: count for name, count in stated if type(count) is int}
    return Evidence(
        open_source(resolve(folder, {})), open_memory(model), run(model), open_memory(full), heads
    )


def layout_of(checkpoint):
    return describe(checkpoint, list(registry.plugins(Adapter).working.values()), {})


def judge(evidence):
    # An attention that made-up inputs do not reach counts too, and so does one that has no softmax.
    tensors, trace = evidence.saved.tensors, evidence.trace
    named = any(re.search("attn|attention", key) and len(tensors[key].shape) > 1 for key in tensors)
    result = Judgement(attends=bool(trace.attentions) or named)
    try:
        layouts = {"as saved": layout_of(evidence.saved)}
        if evidence.live.tensors.keys() - tensors.keys() - {"lm_head.weight"}:
            layouts["in memory"] = layout_of(evidence.live)
        result.faults += head_faults(layout_of(evidence.full), evidence.heads)
    except TerrainError as error:
        result.faults.append(f"refused: {error}")
        return result
    for form, layout in layouts.items():
        for status, message in objections(layout, trace):
            (result.faults if status == "failed" else result.doubts).append(f"{form}, {message}")
    blocks = [site for site in layouts["as saved"].sites if site.is_block]
    queries = (site.weights["q"] for site in blocks)
    steps = {use.step for q in queries for use in trace.uses(q.stored.read() if q.is_product else q.read())}
    result.missed = len(set(range(len(trace.attentions))) - steps)
    result.blocks, result.wired = len(blocks), sum(site.norm is not None for site in blocks)
    result.adapters = sorted(layouts["as saved"].adapters)
    return result


def objections(layout, trace):
    yield from (("failed", f"{name} crashed: {error}") for name, error in layout.failures.items())
    for site in (site for site in layout.sites if site.is_block):
        if (verdict := agreement.block(site, trace)).status != "passed":
            yield verdict.status, f"{site.module}: {verdict.message}"
    with_roles = [site for site in layout.sites if site.kind != "other"]
    for verdict in (agreement.orientation(with_roles, trace), wiring(layout.sites, trace)):
        if verdict.status == "failed":
            yield verdict.status, verdict.message


def head_faults(layout, heads):
    """Shrinking makes head counts alike, so a wrong key of the config may show only at full size."""
    for site in (site for site in layout.sites if site.is_block):
        module = site.weights["q"].module
        stated = heads.get(module) or heads.get(module.rpartition(".")[0])
        if stated and site.heads != stated:
            yield f"at full size, {site.module} has {stated} heads and not {site.heads}"
