"""Compare the norms and streams that an adapter declares with what the library's module computed."""

from collections.abc import Iterator, Sequence

import numpy as np

from terrain.formatting import first_few
from terrain.kit.forward_trace import Normed, Projection, Trace
from terrain.kit.outcomes import Answer, failed, not_checked, passed
from terrain.model.sites import Site, Weight
from terrain.model.spaces import Norm
from terrain.model.views import Times

_TOLERANCE = 1e-3  # between unit vectors; a wrong gain is off by 0.3, and a wrong centring by 1/√width
_ADVICE = "Correct the norms given to `pre_norm`, `post_norm` or `ends`"


def wiring(sites: Sequence[Site], trace: Trace) -> Answer:
    """Each matrix must read the norm that is declared for it, and each block add to the declared stream."""
    declared = {name: weight for name, weight in _matrices(sites) if weight.foldable}
    if not declared:
        return not_checked("it names no norms, so nothing is folded. See `pre_norm` and `post_norm`")
    unreached = []
    for name, weight in declared.items():
        uses = trace.uses(_reader(weight).read())
        if not uses:
            unreached.append(name)
        elif problem := _before(weight, uses[0], trace) or _after(weight, uses[0], trace):
            return failed(f"{name} ({weight.key}) {problem}. {_ADVICE}")
    for site in sites:
        if problem := _stream(site, trace):
            return failed(f"{site.address('')}: {problem}".replace(" :", ":"))
    checked = len(declared) - len(unreached)
    if not checked:
        return not_checked(trace.error or "no matrix with a norm took part in the run")
    message = f"{checked} matrices have the module's own norms on both sides"
    if unreached:
        message += f". The run did not use: {first_few(unreached, 3)}"
    if unfolded := list(_without_norms(sites)):
        message += f". No norms are named for: {first_few(unfolded, 3)}"
    return passed(message)


def _without_norms(sites: Sequence[Site]) -> Iterator[str]:
    """The matrices at the residual stream that stay as they are stored."""
    for name, weight in _matrices(sites):
        spaces = weight.wiring.reads, weight.wiring.writes
        if not weight.foldable and any(space and space.kind == "residual" for space in spaces):
            yield name


def _matrices(sites: Sequence[Site]) -> Iterator[tuple[str, Weight]]:
    for site in sites:
        for address, weight in site.items():
            if len(weight.shape) == 2 and not weight.wiring.lookup:
                yield str(address), weight
        if site.unembedding:  # a head that is tied to the table has no role of its own
            yield str(site.address("head")._replace(kind="embedding")), site.unembedding


def _reader(weight: Weight) -> Weight:
    """Of a product, the factor that meets the input."""
    factors = [view.other for view in weight.views if isinstance(view, Times) and view.other.is_matrix]
    return factors[-1] if factors else weight


def _before(weight: Weight, use: Projection, trace: Trace) -> str | None:
    norm, real = weight.wiring.before, _feeding(use, trace)
    assert norm is not None
    if real and not norm.divides:
        # What feeds the first layer, or a cross-attention from outside, need not be this weight's to fold.
        reads = weight.wiring.reads
        outside = reads and (reads.kind == "context" or (reads.kind == "residual" and real is trace.norms[0]))
        return None if outside else f"reads the result of {real.name}, and no norm is declared"
    if real:
        return _unlike(norm, real, "reads")
    whole = use.given.shape[1] == weight.shape[1] and _factor(norm).size in (1, weight.shape[1])
    if norm.divides and whole:  # the module may norm without a submodule
        normed = use.given / _factor(norm)
        if abs(np.median(np.sqrt(np.mean(normed**2, axis=1))) - 1) > 0.03:
            return f"does not read the result of {norm.gain.key if norm.gain else 'a norm'}"
    return None


def _after(weight: Weight, use: Projection, trace: Trace) -> str | None:
    if weight.shape[1] != use.given.shape[1]:
        return None
    result, norm = use.given[-1] @ weight.read().T, weight.wiring.after
    later = trace.norms[_norms_before(use, trace) :]
    by_head = weight.wiring.writes and weight.wiring.writes.kind == "head"
    for real in later:
        written = result[: real.given.shape[1]] if by_head else result  # a norm may take one head at a time
        if not _has_row(real.given, written):
            continue
        if not norm.divides:
            return f"writes into {real.name}, and no norm on its result is declared"
        return _unlike(norm, real, "writes into")
    return None


def _norms_before(use: Projection, trace: Trace) -> int:
    position = trace.projections.index(use)
    return sum(real.after <= position for real in trace.norms)


def _feeding(use: Projection, trace: Trace) -> Normed | None:
    """The norm whose result a projection read. One inside an attention module is bypassed in the run."""
    earlier = trace.norms[: _norms_before(use, trace)][::-1]
    direct = (real for real in earlier if _has_row(real.result, use.given[-1]))
    bypassed = (real for real in earlier if _has_row(real.given, use.given[-1]))
    return next(direct, None) or next(bypassed, None)


def _unlike(norm: Norm, real: Normed, verb: str) -> str | None:
    """How a declared norm differs from a real one, if it does."""
    if norm.gain and norm.gain.size != real.given.shape[1]:
        return f"{verb} {real.name}, which is not as wide as {norm.gain.key}"
    plain, centred = real.given, real.given - real.given.mean(axis=1, keepdims=True)
    factor = _factor(norm)
    if _parallel((centred if norm.centred else plain) * factor, real.result):
        return None
    if _parallel((plain if norm.centred else centred) * factor, real.result):
        return f"{verb} {real.name}, which is {'an RMSNorm' if norm.centred else 'a LayerNorm'}"
    for offset, text in ((1, 'adds 1 to its gain: add "+1" to'), (-1, 'adds nothing: remove "+1" from')):
        if norm.gain and any(_parallel(x * (factor + offset), real.result) for x in (plain, centred)):
            return f"{verb} {real.name}, which {text} the kind"
    return f"{verb} {real.name}, and not {norm.gain.key if norm.gain else 'a norm without a gain'}"


def _stream(site: Site, trace: Trace) -> str | None:
    """A block's result is added to its norm's input, or to its result if that stands on the stream."""
    norm, weights = site.norm, [w for w in site.weights.values() if len(w.shape) == 2]
    if not (norm and norm.divides) or site.expert is not None:
        return None
    readers = [use for w in weights if w.wiring.before is norm for use in trace.uses(w.read())]
    real = _feeding(readers[0], trace) if readers else None
    if not real:
        return None
    writers = [w for w in weights if w.wiring.writes and w.wiring.writes.kind == "residual"]
    for writer in writers:
        view = writer.read()
        uses = trace.uses(view)
        if not uses or uses[0].given.shape != (len(real.given), view.shape[1]):
            continue
        added = uses[0].given @ view.T
        later = trace.norms[_norms_before(uses[0], trace) :]
        if not later or not added.shape == real.given.shape == later[0].given.shape:
            continue
        kept = real.given if norm.on_stream else real.result  # as it would be if declared wrongly
        if _parallel(kept + added, later[0].given):
            stands, builder = ("before", "pre") if norm.on_stream else ("after", "post")
            return f"the module's norms stand {stands} its blocks; use `{builder}_norm`"
    return None


def _factor(norm: Norm) -> np.ndarray:
    return norm.factor.read().ravel() if norm.factor else np.ones(1)


def _has_row(values: np.ndarray, row: np.ndarray) -> bool:
    if values.shape[1] != len(row):
        return False
    squares = np.einsum("ij,ij->i", values, values) * (row @ row)
    near = values[(values @ row) ** 2 > 0.99 * squares]  # a quick look first, at the angle
    return bool(len(near) and (_distances(near, row[None]) < _TOLERANCE / 10).any())


def _parallel(a: np.ndarray, b: np.ndarray) -> bool:
    """Row by row, but for rows of zeros, which padding gives."""
    distances = _distances(a, b)
    return bool((distances < _TOLERANCE).any() and not (distances >= _TOLERANCE).any())


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Between the rows at unit length. It is NaN, and so not small, for a row of zeros."""
    with np.errstate(invalid="ignore"):
        a, b = (x / np.linalg.norm(x.astype(float), axis=1, keepdims=True) for x in (a, b))
    return np.linalg.norm(a - b, axis=1)
