"""Small Llamas that are really trained: two from one seed, and one from the other."""

import copy

import numpy as np
import pytest

import terrain
from kinship import derive as d


@pytest.fixture(scope="module")
def models():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    start = LlamaForCausalLM(LlamaConfig(vocab_size=128, **sizes))
    words = ["".join(d.WORDS[n] for n in torch.randint(d.TOKENS, (3,))) for _ in range(300)]
    text = torch.tensor(list(" ".join(words[int(300 * x**3)] for x in torch.rand(5000)).encode()))

    def trained(model, steps):
        model = copy.deepcopy(model)
        optimiser = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.1)
        for _ in range(steps):
            batch = text[torch.randint(len(text) - 32, (8, 1)) + torch.arange(32)]
            model(batch, labels=batch).loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        return model

    first = trained(start, 60)
    return {
        "start": start,
        "first": first,
        "twin": trained(start, 60),
        "young twin": trained(start, 5),
        "child": trained(first, 20),
        "other child": trained(first, 20),
    }


def answers(a, b):
    """From `lineage`, and from `compare`."""
    summary = terrain.summary(terrain.compare(a, b, out=None))
    assert terrain.lineage(a, b).metadata["related"] is summary["related"]
    return summary["related"], summary["verdict"]


def test_two_short_trainings_from_one_seed_are_not_related(models):
    assert answers(models["first"], models["twin"]) == (False, "same-start")


def test_a_twin_that_has_learned_too_little_to_tell_gets_no_answer(models):
    assert answers(models["first"], models["young twin"])[0] is None


@pytest.mark.parametrize("pair", [("start", "first"), ("first", "child"), ("child", "other child")])
def test_a_young_model_is_related_to_those_that_were_trained_on_from_it(models, pair):
    assert answers(*(models[name] for name in pair)) == (True, "fine-tuned")


def shuffled(model):
    """The stream's dimensions, in another order."""
    order = np.random.default_rng(0).permutation(64)
    writes = ("norm", "o_proj", "down_proj")
    weights = model.state_dict().items()
    return {key: w[order] if any(part in key for part in writes) else w[:, order] for key, w in weights}


@pytest.mark.parametrize(("other", "related"), [("twin", None), ("child", True), ("first", True)])
def test_a_shuffle_does_not_make_a_twin_a_relative(models, other, related):
    assert terrain.lineage(models["first"], shuffled(models[other])).metadata["related"] is related
