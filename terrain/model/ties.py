"""Find tensors that are another tensor under a second name, and a head that should be one and is not."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from terrain.aliases import Config
from terrain.checkpoint.tensors import Tensor
from terrain.model.shapes import Fault, Faults
from terrain.model.sites import Site, Weight

_BLOCK = 2**22
_TIE = "tie_word_embeddings"
_ROUNDING = 0.25  # the relative error of a copy in another type, down to four bits


def ties(sites: Sequence[Site]) -> dict[str, str]:
    """Map each alias of an embedding table, or of an output bias, to the key that is measured.

    A `.bin` file shares their storage, and a safetensors file may hold a copy. Equal weights inside layers
    stay apart: there, a repeat is a finding.
    """
    outside = [
        (site, w) for site in sites if site.layer is None and not site.skip for w in site.weights.values()
    ]
    vocabularies = {weight.shape[0] for site, weight in outside if site.kind == "embedding" and weight.shape}
    widths = {weight.shape[1] for site in sites for weight in site.weights.values() if weight.is_matrix}
    originals: dict[Hashable, list[Weight]] = defaultdict(list)
    found = {}
    for site, weight in outside:
        shape = weight.stored.shape
        candidate = site.kind == "embedding" or (len(shape) == 2 and shape[0] in vocabularies - widths)
        output_bias = len(shape) == 1 and shape[0] in vocabularies - widths
        earlier = originals[site.component, shape]
        compare = candidate or output_bias
        twin = next(
            (w for w in earlier if w.key != weight.key and _same(w.stored, weight.stored, compare)), None
        )
        if twin:
            found[weight.key] = twin.key
        elif len(earlier) < 16:
            earlier.append(weight)
    return found


def broken_ties(sites: Sequence[Site], tied: Mapping[str, str], config: Config) -> Faults:
    """Heads that differ from the table which the config ties them to. `tied` is what `ties` has found."""
    # transformers 4 leaves the setting out where it is true, and 5 writes it as true for any T5.
    promised = config.get(_TIE, str(config.get("transformers_version")).startswith("4."))
    if isinstance(text_config := config.get("text_config"), dict):  # both have to say so
        promised = promised and text_config.get(_TIE)
    if not promised or "relative_attention_num_buckets" in config:
        return
    for site in sites:
        table, head = site.table, site.weights.get("head")
        if not (table and head and table.shape == head.shape and table.stored.at_hand):
            continue
        if tied.get(head.key, head.key) != tied.get(table.key, table.key) and not _is_rounded(head, table):
            text = f"the config ties it to {table.key}, yet the two differ: a loader may drop either."
            yield head.key, Fault("untied", text)


def _is_rounded(copy: Weight, original: Weight) -> bool:
    if copy.stored.dtype == original.stored.dtype:
        return False
    a, b = (weight.read(slice(0, 1024)).astype(float) for weight in (copy, original))
    return bool(np.linalg.norm(a - b) <= _ROUNDING * np.linalg.norm(b))


def _same(a: Tensor, b: Tensor, by_content: bool) -> bool:
    if a.storage == b.storage:
        return True
    if not (by_content and a.shape and a.at_hand and b.at_hand):
        return False
    step = max(1, _BLOCK * a.shape[0] // a.size)
    blocks = [slice(0, 8), *(slice(start, start + step) for start in range(8, a.shape[0], step))]
    return all(np.array_equal(a.read(rows), b.read(rows), equal_nan=True) for rows in blocks)
