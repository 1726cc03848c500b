"""The commands of docs/recipes.md run as they are written, and docs/json.md has every key that is printed."""

import re
import shlex
from pathlib import Path

import pytest

from manual import documented_keys, sections
from support import bert_weights, gaussian, key, save_bert
from track.walks import save_run, walk


def blocks(section, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)).splitlines()


def trained(weights, seed, names=None):
    names = list(names or weights)
    noise = {name: gaussian(*weights[name].shape, seed=[seed, n]) for n, name in enumerate(names)}
    return weights | {name: weights[name] + 0.003 * noise[name] for name in names}


def a_release():
    base = bert_weights()
    save_bert("base", base)
    save_bert("tuned", trained(base, 1, [key(2, "q"), key(2, "up"), key(0, "down")]))


def a_merge(folder="."):
    base = bert_weights()
    chat, code = trained(base, 1), trained(base, 2)
    merged = {name: 0.7 * chat[name] + 0.3 * code[name] for name in base}
    for name, weights in {"base": base, "chat": chat, "code": code, "merged": merged}.items():
        save_bert(Path(folder, name), weights)


def a_model_that_runs():
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    from probe.worlds import COLOURS, TEXT, WORDS

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT))
    model.save_pretrained("base")
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)}).save_pretrained("base")
    Path("texts.txt").write_text("\n".join(f"a {colour} and white" for colour in COLOURS))
    weights = load_file("base/model.safetensors")
    for name in [name for name in weights if "proj" in name]:
        scale = weights[name].abs().max() / 448
        weights |= {name: (weights[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
    model.config.save_pretrained("quantised")
    save_file(weights, "quantised/model.safetensors")


def a_run():
    save_run(walk(range(0, 50, 10), pace=lambda step: 5e-3 if step >= 30 else 2e-4), last=40)


def a_zoo():
    a_merge("zoo")
    save_bert("zoo/stranger", bert_weights(seed=7))


RECIPES = {
    "Gate a release": a_release,
    "Check a merge": a_merge,
    "Choose what to quantise": a_model_that_runs,
    "Watch a run": a_run,
    "Sort a zoo": a_zoo,
}


@pytest.mark.parametrize("title", sections("recipes.md"))
def test_a_recipe_prints_what_the_page_shows(title, command):
    RECIPES[title]()
    recipe, printed = sections("recipes.md")[title], ""
    for line in blocks(recipe, "sh"):
        program, *arguments = shlex.split(line, comments=True)
        status = re.search(r"# exits with status (\d+)", line)
        outcome = command(*arguments)
        assert (program, outcome.status) == ("terrain", int(status[1]) if status else 0), outcome
        printed += outcome.out
    shown = [part for line in blocks(recipe, "text") for part in line.split("…")]
    assert shown
    for part in shown:
        assert " ".join(part.split()) in " ".join(printed.split())
    for report in re.findall(r"`(reports/\S+)`", recipe):
        assert Path(report).exists()


RESULTS = {
    "check": (a_merge, ["check chat --against base"]),
    "profile": (a_merge, ["profile base chat code"]),
    "compare": (a_merge, ["compare chat code --base base"]),
    "lineage": (a_merge, ["lineage base chat", "lineage merged --from chat code"]),
    "track": (a_run, ["track run --metrics health"]),
    "probe": (a_model_that_runs, ["probe base --data texts.txt"]),
}
OTHERS = {
    "inspect": (a_merge, ["inspect base"]),
    "list": (a_merge, ["list"]),
    "audit": (a_merge, ["audit"]),
    "plugin check": (a_merge, ["plugin check dead_neurons"]),
}


@pytest.mark.parametrize("title", RESULTS | OTHERS)
def test_the_documented_keys_are_those_that_are_printed(title, command):
    prepare, lines = (RESULTS | OTHERS)[title]
    prepare()
    printed = set()
    for line in lines:
        document = command(*line.split(), "--json").json
        printed.update(*(document if isinstance(document, list) else [document]))
    shared = documented_keys("Every result") if title in RESULTS else set()
    assert printed - shared == documented_keys(title)
