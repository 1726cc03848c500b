"""The checks of an adapter."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property

from terrain.checkpoint.tensors import Checkpoint
from terrain.formatting import first_few
from terrain.kit.adapter_attempts import attempt_adapter, located
from terrain.kit.outcomes import Answer, failed, not_checked, passed
from terrain.kit.sample_models import Replica, SampleModel, replica
from terrain.model.adapter import Adapter
from terrain.model.sites import Mismatch, Site
from terrain.registry import Plugin


def pattern(key: str) -> str:
    """A name with its layer numbers left out."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "N", key).removesuffix(".weight")


@dataclass
class Trial:
    """An adapter on one checkpoint."""

    plugin: Plugin[Adapter]
    checkpoint: Checkpoint

    def __post_init__(self) -> None:
        self.attempt, self.layout = attempt_adapter(self.plugin, self.checkpoint)
        self.sites = [site for site in self.attempt.sites if not site.skip]

    @cached_property
    def unclaimed(self) -> list[str]:
        tied = () if isinstance(self.layout, str) else self.layout.tied
        matrices = (key for key, tensor in self.checkpoint.tensors.items() if len(tensor.shape) > 1)
        return sorted({pattern(key) for key in matrices if key not in self.attempt.found and key not in tied})

    @cached_property
    def unclaimed_vectors(self) -> list[str]:
        """Those that could be a norm's gain."""
        vectors = (key for key, tensor in self.checkpoint.tensors.items() if len(tensor.shape) == 1)
        return sorted(
            {pattern(key) for key in vectors if key not in self.attempt.found and "bias" not in key}
        )


def keys(trial: Trial) -> Answer:
    """The names that the adapter asks for exist."""
    attempt = trial.attempt
    if attempt.error and not isinstance(attempt.error, Mismatch):
        return failed(f"the adapter raises {located(attempt.error, trial.plugin.value.function)}")
    if attempt.stacks and not any(attempt.stacks.values()):
        lists = (name.partition(".N")[0] for name in trial.unclaimed if ".N" in name)
        return failed(
            f"there are no numbered layers under {first_few(attempt.stacks)}. "
            f"Give `layers` one of: {first_few(lists) or '(the checkpoint has none)'}"
        )
    for needed, free in ((attempt.needed, trial.unclaimed), (attempt.needed_norms, trial.unclaimed_vectors)):
        if needed:
            name = pattern(needed[0])
            nearest = first_few(get_close_matches(name, free, n=3, cutoff=0)) or "none"
            return failed(f"there is no tensor {name}. The nearest unclaimed names are: {nearest}")
    # Other names may be absent, as a gate is from an ungated MLP, unless they look like a slip.
    absent = set(map(pattern, attempt.missed)) - set(map(pattern, attempt.found))
    for name in sorted(absent):
        parent, _, leaf = name.rpartition(".")
        unused = (other.rpartition(".") for other in (*trial.unclaimed, *trial.unclaimed_vectors))
        siblings = [other_leaf for other_parent, _, other_leaf in unused if other_parent == parent]
        if near := get_close_matches(leaf, siblings, n=1, cutoff=0.85):
            return failed(f"there is no tensor {name}. Did you mean {near[0]}?")
    if isinstance(attempt.error, Mismatch) and str(attempt.error).startswith("there is no tensor"):
        return failed(
            f"{attempt.error}. Test a weight with `if` before asking for its shape, or correct its name"
        )
    if not attempt.error and not isinstance(trial.layout, str) and not trial.layout.adapters:
        return failed(
            "terrain would not choose this adapter: it finds no attention, convolution or MLP in a layer. "
            f"It misses {first_few(sorted(absent)) or 'nothing'}; "
            f"the checkpoint has {first_few(trial.unclaimed) or 'no more'}"
        )
    return passed(f"{len(attempt.found)} tensors found")


def shapes(trial: Trial) -> Answer:
    """Views fit their tensors, a block's weights fit each other, and the config agrees."""
    advice = "Weights are [out, in]; one that is stored as [in, out] needs `.weight.T` before it is split"
    if error := trial.attempt.error:
        return failed(f"{located(error, trial.plugin.value.function).removeprefix('Mismatch ')}. {advice}")
    if conflicts := [conflict for conflict in trial.attempt.conflicts if "heads" not in conflict]:
        return failed(f"{conflicts[0]}. Check the `width` and `depth` keys given to `layers`. {advice}")
    for site in trial.sites:
        if site.kind != "mlp" or not site.weights.keys() >= {"up", "down"}:
            continue
        up, down = site.weights["up"], site.weights["down"]
        if len(up.shape) == len(down.shape) == 2 and up.shape[0] != down.shape[1]:
            return failed(
                f"up ({up.key}) has {up.shape[0]} neurons and down ({down.key}) reads {down.shape[1]}. "
                f"Split a fused gate from it with `.split(2)`, or transpose. {advice}"
            )
    return passed("the views fit their tensors and the config")


def heads(trial: Trial) -> Answer:
    """Every attention block has a head count that divides it."""
    advice = "Name the config's key in `layers(…, heads=KEY)`, or correct `attention(…, heads=N)`"
    if conflicts := [conflict for conflict in trial.attempt.conflicts if "heads" in conflict]:
        return failed(f"{conflicts[0]}. {advice}")
    blocks = [site for site in trial.sites if site.is_block]
    if not blocks:
        return not_checked("the adapter yields no attention")
    if uncounted := [site for site in blocks if not site.heads]:
        if not trial.checkpoint.config:
            return not_checked("there is no config, and the adapter knows no head count without one")
        stated = first_few(key for key in trial.checkpoint.config if "head" in key)
        return failed(
            f"{uncounted[0].address('q')} has no head count. {advice}. The config has: {stated or 'none'}"
        )
    return passed(first_few(map(_heads, blocks)))


def _heads(site: Site) -> str:
    shared = f" on {site.kv_heads} KV" if site.kv_heads != site.heads else ""
    return f"{site.heads} of {site.head_size}{shared}"


def addresses(trial: Trial) -> Answer:
    """No two weights share an address, and no weight has two."""
    items = [item for site in trial.sites for item in site.items()]
    for address, count in Counter(address for address, _ in items).items():
        if count > 1:
            names = first_few(weight.key for at, weight in items if at == address)
            return failed(
                f"{count} weights are at {address}: {names}. "
                "Give each its own stack, layer, role or expert, or pass `cross=True`"
            )
    views: dict[tuple[str, str], str] = {}
    for address, weight in items:
        if (view := (weight.key, repr(weight.views))) in views:
            return failed(f"{weight.key} is both {views[view]} and {address}. Name it once, or split it")
        views[view] = str(address)
    if isinstance(trial.layout, str) and not trial.attempt.conflicts:
        return failed(trial.layout)
    return passed(f"{len(items)} weights, each at its own address")


def unclaimed(trial: Trial) -> Answer:
    """Lists the matrices that will be measured without a role. That is allowed."""
    if not trial.unclaimed:
        return passed("every matrix has a role")
    return passed(f"measured without a role: {first_few(trial.unclaimed, 12)}")


STRUCTURE: list[Callable[[Trial], Answer]] = [keys, shapes, heads, addresses, unclaimed]
BEHAVIOUR = ["attention", "orientation", "wiring"]
NAMES = [*(check.__name__ for check in STRUCTURE), *BEHAVIOUR]


def check_adapter(plugin: Plugin[Adapter], model: SampleModel) -> Iterator[tuple[str, Answer]]:
    """Structure is checked on the real headers if there are any, and behaviour on a shrunken replica."""
    with replica(model) as small:
        if model.checkpoint:
            checkpoint = model.checkpoint
        elif isinstance(small, Replica):
            checkpoint = small.checkpoint
        else:
            answer = not_checked(f"{small}. Give a checkpoint or config with --model")
            yield from ((name, answer) for name in NAMES)
            return
        trial, blocked = Trial(plugin, checkpoint), None
        for check in STRUCTURE:
            answer = blocked or check(trial)
            yield check.__name__, answer
            if answer.status == "failed" and check in (keys, shapes):
                blocked = not_checked(f"mend `{check.__name__}` first")
        if blocked or isinstance(small, str):
            yield from ((name, blocked or not_checked(str(small))) for name in BEHAVIOUR)
        else:
            yield from _behaviour(plugin, small, trial)


def _behaviour(plugin: Plugin[Adapter], small: Replica, trial: Trial) -> Iterator[tuple[str, Answer]]:
    from terrain.kit import agreement
    from terrain.kit.wiring import wiring

    if trial.checkpoint is not small.checkpoint:
        trial = Trial(plugin, small.checkpoint)
        for check in (keys, shapes):
            answer = check(trial)
            if answer.status == "failed":
                # Other names may be another library's layout; other sizes are no excuse.
                status = failed if trial.attempt.found and keys(trial).status == "passed" else not_checked
                message = f"on the shrunken model that the library saves, {answer.message}"
                yield from ((name, status(message)) for name in BEHAVIOUR)
                return
    yield "attention", agreement.attention(trial.sites, small.trace)
    yield "orientation", agreement.orientation(trial.sites, small.trace)
    yield "wiring", wiring(trial.sites, small.trace)
