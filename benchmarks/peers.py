"""What terrain is measured against. Each runs as a process of its own: `python peers.py NAME ARGUMENT…`."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from processes import WORK

PACKAGES = WORK / "weightwatcher"


def install_weightwatcher() -> None:
    """Into a folder of the benchmark's, with libraries of its own choice."""
    if not PACKAGES.exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--target", PACKAGES, "weightwatcher==0.7.7"]
        subprocess.run(pip, check=True)


def weightwatcher(folder: str) -> None:
    """Its fastest exact call. It uses a GPU by itself if torch finds one."""
    sys.path.insert(0, str(PACKAGES))
    import weightwatcher

    print(len(weightwatcher.WeightWatcher(model=folder).analyze(max_N=10**6)), "matrices")


def script(library: str, text: str, vision: str) -> None:
    """The paper's comparison as a researcher would write it. It has no chance levels."""
    import numpy as np
    import torch
    from transformers import AutoModel

    if library == "torch":
        singular_values, given = torch.linalg.svdvals, lambda weight: weight
    else:
        from scipy.linalg import svdvals

        singular_values, given = svdvals, torch.Tensor.numpy
    sides = (
        [
            given(w.detach())
            for name, w in AutoModel.from_pretrained(f).named_parameters()
            if "attention" in name and w.ndim == 2
        ]
        for f in (text, vision)
    )
    cosines, correlations = [], []
    for a, b in zip(*sides, strict=True):
        first, second, joint = (np.asarray(singular_values(w)) for w in (a, b, a.T @ b))
        cosines.append(joint.sum() / np.linalg.norm(first) / np.linalg.norm(second))
        correlations.append(np.corrcoef(first, second)[0, 1])
    print(f"{len(cosines)} pairs: {np.mean(cosines):.4f} {np.mean(correlations):.4f}")


def floor(*folders: str) -> None:
    """Prints the seconds of the products and eigenvalue calls alone: terrain's own, and then NumPy's.

    One model takes every spectrum; two take three spectra and a product for each attention pair. The
    matrices are already in memory, in float64.
    """
    from threadpoolctl import threadpool_limits

    import terrain
    from terrain.algebra.backend import Backend, backend
    from terrain.run.scheduling import cores

    def matrices(folder: str) -> list[Any]:
        weights = (
            weight.read().reshape(weight.shape[0], -1).astype(float)
            for address, weight in terrain.inspect(folder).layout.items()
            if weight.is_matrix and (len(folders) == 1 or address.kind == "attention")
        )
        return sorted(
            (w if len(w) >= w.shape[1] else w.T for w in weights), key=lambda w: -w.size * w.shape[1]
        )

    def decompose(on: Backend, a: Any, b: Any = None) -> None:
        for w in [a] if b is None else [a, b, a.T @ b]:
            on.eigenvalues(on.gram([w], w.shape[1]))

    models = [matrices(folder) for folder in folders]
    with threadpool_limits(1), ThreadPoolExecutor(cores()) as threads:
        for on in (backend("cpu"), Backend()):
            start = time.perf_counter()
            list(threads.map(partial(decompose, on), *models))
            print(time.perf_counter() - start)


def svdvals_loop(folder: str, device: str) -> None:
    """Singular values alone, in float32."""
    import torch
    from safetensors import safe_open

    with safe_open(f"{folder}/model.safetensors", "pt") as file:
        for weight in map(file.get_tensor, file.keys()):
            if weight.ndim > 1:
                torch.linalg.svdvals(weight.to(device).float().flatten(1)).cpu()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
