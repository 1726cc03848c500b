"""`terrain lineage` beside modeldna and the provenance kit, on a zoo, and at Llama-8B's shapes.

    python benchmarks/lineage.py peers --modeldna DIR --provenance DIR [--cases DIR]
    python benchmarks/lineage.py zoo
    python benchmarks/lineage.py large

Each peer's DIR is where `pip install --target` put it. `--cases` is a folder of models, of which each is set
against the one called `base`. The provenance kit is slow, and runs once for each pair.
`large` writes 32 GB, which are kept for the next run.
"""

import argparse
import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file

from generated import Shapes
from processes import WORK, Command, side_by_side, terrain, timed

PAIR = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
OUT = WORK / "lineage-results"


def llama(layers: int, width: int, inner: int, shared: int, tokens: int) -> Shapes:
    yield from (("model.embed_tokens.weight", (tokens, width)), ("lm_head.weight", (tokens, width)))
    yield "model.norm.weight", (width,)
    parts = {
        **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (width, width)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (shared, width)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (inner, width)),
        "mlp.down_proj": (width, inner),
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (width,)),
    }
    for layer in range(layers):
        yield from ((f"model.layers.{layer}.{part}.weight", shape) for part, shape in parts.items())


def peer(folder: Path, module: str, function: str, *arguments: str | Path) -> Command:
    path = str(folder.absolute())
    code = f"import sys; sys.path.insert(0, {path!r}); from {module} import {function}; {function}()"
    return [sys.executable, "-c", code, *arguments]


def peers(modeldna: Path, provenance: Path, cases: Path | None) -> None:
    patterns = ["*.json", "*.txt", "model.safetensors"]
    links = [WORK / repo.partition("/")[2] for repo in PAIR]
    WORK.mkdir(parents=True, exist_ok=True)
    for repo, link in zip(PAIR, links, strict=True):
        link.unlink(missing_ok=True)
        link.symlink_to(snapshot_download(repo, allow_patterns=patterns))
    pairs = {"SmolLM2 pair": links}
    for folder in sorted(cases.absolute().iterdir()) if cases else ():
        pairs |= {folder.name: [folder.with_name("base"), folder]} if folder.name != "base" else {}
    for number, (name, (a, b)) in enumerate(pairs.items()):
        commands = {"terrain": terrain("lineage", a, b, "--force", "--out", OUT)}
        if not number:  # by relative names, since modeldna names a file after the two paths
            commands["modeldna"] = peer(modeldna, "modeldna.cli", "app", "compare", b.name, a.name)
        timings = side_by_side(commands, 1 if number else 3)
        kit = peer(provenance, "provenancekit.cli", "main", "compare", a, b, "--no-cache", "--plain")
        try:
            timings["provenance kit"] = timed(kit)
        except SystemExit as failure:  # one case that it cannot read should not cost the others
            print(f"{name:14} provenance kit  not run: {str(failure).splitlines()[-1]}", flush=True)
        for tool, timing in timings.items():
            print(
                f"{name:14} {tool:15} {timing} {timing.seconds / timings['terrain'].seconds:6.1f}×",
                flush=True,
            )


def zoo() -> None:
    """Twenty families of ten, and one family of 200. Each model has 1.4M parameters."""
    shapes, rng = dict(llama(4, 128, 512, 128, 1500)), np.random.default_rng(0)

    def write(folder: Path, start: dict[str, np.ndarray] | None) -> dict[str, np.ndarray]:
        noise = {key: 0.02 * rng.standard_normal(shape, np.float32) for key, shape in shapes.items()}
        weights = {key: start[key] + 0.1 * w for key, w in noise.items()} if start else noise
        folder.mkdir(parents=True)
        save_file({key: w.astype(np.float16) for key, w in weights.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text('{"model_type": "llama", "num_attention_heads": 4}')
        return weights

    for size in (10, 200):
        folder = WORK / "lineage-zoo"
        for old in (folder, OUT):
            shutil.rmtree(old, ignore_errors=True)
        for number in range(0, 200, size):
            base = write(folder / f"base-{number}", None)
            for child in range(1, size):
                write(folder / f"tuned-{number}-{child}", base)
        whole = timed(terrain("lineage", folder, "--out", OUT))
        write(folder / "new", base)
        more = timed(terrain("lineage", folder, "--out", OUT))
        print(f"Families of {size:3}: {whole}; one more: {more}; {more.output.splitlines()[0]}", flush=True)
        shutil.rmtree(folder)


def large() -> None:
    """A model and a fine-tune, in bfloat16. They repeat a pool of values, as drawing 16 billion is slow."""
    folders = {WORK / "lineage-8b-base": 0.0, WORK / "lineage-8b-tuned": 0.1}
    for folder, change in folders.items():
        if not (folder / "model.safetensors").exists():
            write_8b(folder, change)
    for state in ("as found", "again"):
        timing = timed(terrain("lineage", *folders, "--force", "--out", OUT))
        print(f"Two of Llama-8B's shapes, {state}: {timing}", flush=True)
    print(timing.output)


def write_8b(folder: Path, change: float) -> None:
    rng, header, end = np.random.default_rng(0), {}, 0
    base, noise = 0.02 * rng.standard_normal((2, 2**24), np.float32)
    pool = ((base + change * noise).view(np.uint32) >> 16).astype("<u2")
    for key, shape in llama(32, 4096, 14336, 1024, 128256):
        start, end = end, end + 2 * math.prod(shape)
        header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text('{"model_type": "llama", "num_attention_heads": 32}')
    text, step = json.dumps(header).encode(), 2**22
    with (draft := folder / "model.partial").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end // 2, step):
            file.write(pool[rng.integers(len(pool) - step) :][: min(step, end // 2 - start)])
    draft.rename(folder / "model.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["peers", "zoo", "large"])
    for option in ("--modeldna", "--provenance", "--cases"):
        parser.add_argument(option, type=Path, metavar="DIR")
    given = parser.parse_args()
    if given.part == "peers":
        peers(given.modeldna, given.provenance, given.cases)
    else:
        {"zoo": zoo, "large": large}[given.part]()
