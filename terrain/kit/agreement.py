"""Compare what an adapter's weights compute with what the library's module computed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from terrain.formatting import first_few
from terrain.kit.forward_trace import Attended, Projection, Trace
from terrain.kit.outcomes import Answer, failed, not_checked, passed
from terrain.model.sites import Site

_NOUNS = {"q": "queries", "k": "keys", "v": "values"}
_TOLERANCE = 2e-3  # between unit vectors; a wrong weight is off by about 1
_TRANSPOSE = "is transposed. terrain wants [out, in]: add `.weight.T`, or remove the `.T` that it has"


def attention(sites: Sequence[Site], trace: Trace) -> Answer:
    """Head by head, each block must give the module's own queries, keys and values, and then its output."""
    blocks = [site for site in sites if site.is_block]
    if not blocks:
        if trace.attentions:
            return failed(
                "the model computes attention and the adapter yields none; add `layer.attention(…)`"
            )
        return not_checked("the model has no attention")
    answers = [(site, block(site, trace)) for site in blocks]
    for status in ("failed", "not checked"):
        if found := [(site, answer) for site, answer in answers if answer.status == status]:
            site, answer = found[0]
            where = f"{site.address('')} ({len(found)} of {len(blocks)} blocks)".replace("  ", " ")
            return Answer(answer.status, f"{where}: {answer.message}")
    return passed(f"q, k, v and o give what the module computes, in all {len(blocks)} blocks of a small copy")


def orientation(sites: Sequence[Site], trace: Trace) -> Answer:
    """Outside attention blocks too, a row of the adapter's matrix must be a neuron of the module."""
    count, wrong = 0, []
    for site in sites:
        if site.is_block or site.kind in ("conv", "embedding"):
            continue
        order = {}
        for role, weight in site.weights.items():
            if len(weight.shape) != 2 or min(weight.shape) < 2:
                continue
            view = weight.read()
            if not (uses := trace.uses(view)):
                continue
            count += 1
            order[role] = trace.projections.index(uses[0])
            if not _lies_in_a_row(view[0], uses[0].weight):
                wrong.append(f"{role} ({weight.key}) {_TRANSPOSE}")
        if site.kind == "mlp" and order.keys() >= {"up", "down"} and order["down"] < order["up"]:
            wrong.append(f"the module applies {site.weights['down'].key} first; swap `up` and `down`")
        elif site.kind == "mlp" and order.keys() >= {"up", "gate", "down"} and _activates_up(site, trace):
            wrong.append(f"the module's activation acts on {site.weights['up'].key}; swap `up` and `gate`")
    if wrong:
        return failed(wrong[0])
    if not count:
        return not_checked(trace.error or "no MLP or other named matrix took part in the run")
    return passed(f"{count} other matrices have the module's neurons as their rows")


def _lies_in_a_row(values: np.ndarray, matrix: np.ndarray) -> bool:
    rows, _ = np.nonzero(matrix == values[0])
    return any(np.isin(values, matrix[row]).all() for row in rows)


def _activates_up(site: Site, trace: Trace) -> bool:
    """An activation lets through the larger share of a value, the larger that value is."""
    up, gate, down = (site.weights[role].read() for role in ("up", "gate", "down"))
    given, neurons = trace.uses(up)[0].given, trace.uses(down)[0].given[:, -len(up) :]
    if neurons.shape != (len(given), len(up)) or not given.shape[1] == up.shape[1] == gate.shape[1]:
        return False
    by_up, by_gate = given @ up.T, given @ gate.T
    share = np.abs(neurons) / (np.abs(by_up * by_gate) + 1e-30)
    passes = share > np.median(share)
    return bool(np.mean(passes == (by_up > np.median(by_up))) > 0.9)


def block(site: Site, trace: Trace) -> Answer:
    """The answer on one attention block."""
    views = {role: site.weights[role].read() for role in "qkvo"}
    # The module never holds a product, so one is found by its first factor.
    factors = {role: weight.stored.read() for role, weight in site.weights.items() if weight.is_product}
    found_by = [factors.get(role, view) for role, view in views.items()]
    steps = [sorted({use.step for use in trace.uses(values)}) for values in found_by]
    if not any(steps):
        return not_checked(trace.error or "made-up inputs do not reach it as a product of matrices")
    # A run may have broken off inside the block, which has then run again by itself.
    attempts = [step for step in min(filter(None, steps)) if step < len(trace.attentions)]
    if not attempts:
        return not_checked(trace.error or "the module computes no softmax attention")
    first = _at_step(site, views, trace, attempts[0])
    return first if first.status == "passed" else _at_step(site, views, trace, attempts[-1])


def _at_step(site: Site, views: dict[str, np.ndarray], trace: Trace, step: int) -> Answer:
    real = trace.attentions[step]
    size = real.q.shape[-1]
    if site.head_size != size:
        return failed(
            f"the module has {real.heads} heads of {size}, and the adapter gives {site.heads or 'no count'}"
            + (f" of {site.head_size}" if site.heads else "")
            + ". Name the config's key in `layers(…, heads=KEY)`, or correct `attention(…, heads=N)`"
        )
    before, after = ([p for p in trace.projections if p.step == at] for at in (step, step + 1))
    module = _Module(real, len(views["q"]) // size, before, after)
    sources = {}
    for role in "qkv":
        if (source := module.source(views[role], role)) is None:
            return _diagnose(site, module, views, role)
        sources[role] = source
    cross = not np.array_equal(sources["q"], sources["k"])
    if cross != (site.kind == "cross_attention"):
        origin = "another sequence than" if cross else "the same sequence as"
        return failed(f"its keys come from {origin} its queries; pass `cross={cross}`")
    outputs = list(module.outputs())
    if not outputs:
        return not_checked(
            "q, k and v agree, but the module changes the heads' results before it projects them"
        )
    if any(np.array_equal(weight, views["o"]) for _, weight in outputs):
        return passed("")
    if any(np.array_equal(weight, views["o"].T) for _, weight in outputs):
        return failed(f"o ({site.weights['o'].key}) {_TRANSPOSE}")
    names = first_few(name for name, _ in outputs)
    return failed(f"o ({site.weights['o'].key}) does not give the module's output; it applies {names}")


def _diagnose(site: Site, module: _Module, views: dict[str, np.ndarray], role: str) -> Answer:
    subject = f"{role} ({site.weights[role].key})"
    if module.source(views[role].T, role) is not None:
        return failed(f"{subject} {_TRANSPOSE}")
    for other in "qkvo":
        if other != role and module.source(views[other], role) is not None:
            return failed(
                f"the module's {_NOUNS[role]} come from the weight given as {other}. "
                f"Swap {role} and {other}: the order is `attention(q, k, v, o)`"
            )
    starts = [module.origin(role, head) for head in range(module.heads)]
    found = [start for start in starts if start]
    if not found or len(found) < len(starts):
        return not_checked(f"the module's {_NOUNS[role]} are not a plain projection of its input")
    name, _ = found[0]
    rows = list(dict.fromkeys(row for _, row in found))
    size = module.real.q.shape[-1]
    advice = "Cut that weight so"
    if len(rows) > 1 and rows[1] - rows[0] == 3 * size:
        advice = "It is interleaved by head: take `w.reshape(heads, 3, -1, width)[:, i].reshape(-1, width)`"
    return failed(
        f"{subject} does not give the module's {_NOUNS[role]}. Their heads are blocks of {size} rows "
        f"that start at {first_few(map(str, rows), 4)} in {name}, seen as [out, in]. {advice}"
    )


@dataclass
class _Module:
    """One attention of the trace, with the projections that led to it and those that followed."""

    real: Attended
    heads: int
    before: list[Projection]
    after: list[Projection]
    # The order of the features in each head of the queries, which the keys have to share.
    order: np.ndarray | None = None

    def _windows(self, values: np.ndarray, tokens: int) -> Iterator[np.ndarray]:
        """As `[tokens, heads, head size]`. Joint attention has a second sequence ahead or behind."""
        if len(values) % self.heads == 0:
            whole = values.reshape(-1, self.heads, *values.shape[1:]).transpose(0, 2, 1, 3)
            length, rest = divmod(tokens, len(whole))
            if not rest and 1 < length <= whole.shape[1]:
                for part in (whole[:, :length], whole[:, -length:]):
                    yield part.reshape(tokens, self.heads, -1)

    def source(self, view: np.ndarray, role: str) -> np.ndarray | None:
        """The input from which this weight makes the module's queries, keys or values, if there is one."""
        real = getattr(self.real, role)
        count, rest = divmod(len(view), real.shape[-1])
        if rest or not count or self.heads % count:
            return None
        for given in (p.given for p in self.before if p.given.size and p.given.shape[1] == view.shape[1]):
            ours = np.repeat((given @ view.T).reshape(len(given), count, -1), self.heads // count, axis=1)
            for theirs in self._windows(real, len(given)):
                order = {"q": _order(ours, theirs), "k": self.order}.get(role)
                if _alike(ours if order is None else ours[..., order], theirs).all():
                    self.order = order if role == "q" else self.order
                    return given
        return None

    def origin(self, role: str, head: int) -> tuple[str, int] | None:
        """The module's weight, and the row of it, that gives a head's first feature."""
        for projection in self.before:
            for theirs in self._windows(getattr(self.real, role), len(projection.given)):
                rows = np.flatnonzero(_alike(projection.given @ projection.weight.T, theirs[:, head, :1]))
                if len(rows):
                    return projection.name, int(rows[0])
        return None

    def outputs(self) -> Iterator[tuple[str, np.ndarray]]:
        """The matrices that the module applies to the heads' results, which may be part of a wider input."""
        for projection in self.after:
            for results in self._windows(self.real.out, len(projection.given)):
                width = results[0].size
                for columns in (slice(width), slice(-width, None)):
                    given = projection.given[:, columns]
                    if given.shape[1] == width and _alike(given, results.reshape(-1, width)).all():
                        yield projection.name, projection.weight[:, columns]


def _order(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray | None:
    """Some rotary embeddings reorder a head's features. Done to queries and keys alike, that changes no score."""
    a, b = (x[:, 0] / (np.linalg.norm(x[:, 0].astype(float), axis=0) + 1e-300) for x in (ours, theirs))
    order = np.argmax(a.T @ b, axis=0)
    return order if len(set(order)) == len(order) else None


def _alike(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each feature, whether it is the same over all tokens, up to the scale that a module may apply."""
    a, b = (x / (np.linalg.norm(x.astype(float), axis=0) + 1e-300) for x in (a, b))
    return np.linalg.norm(a - b, axis=0) < _TOLERANCE
