"""The statistics against plain hooks in float64, and against their textbook definitions."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import terrain
from probe.worlds import TEXT, hooked, one_by_one, tokenised, values
from terrain_plugins.activations.cka import cka
from terrain_plugins.activations.firing import firing
from terrain_plugins.activations.mutual_knn import mutual_knn

approx = pytest.approx


def plain_cka(x, y):
    """From the unbiased HSIC of Song et al. (2012), equation 5."""

    def hsic(k, m):
        n, k, m = len(k), k - np.diag(np.diag(k)), m - np.diag(np.diag(m))
        return np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)

    k, m = x @ x.T, y @ y.T
    return hsic(k, m) / np.sqrt(hsic(k, k) * hsic(m, m))


def plain_knn(x, y, k=10):
    def nearest(rows):
        units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        return np.argsort(-(units @ units.T), axis=1)[:, 1 : k + 1]

    return np.mean([len({*a} & {*b}) / k for a, b in zip(nearest(x), nearest(y), strict=True)])


def test_the_stream_matches_plain_hooks(zoo):
    result = terrain.probe(zoo / "bert", data=zoo / "texts.txt")
    model = transformers.AutoModel.from_pretrained(zoo / "bert").double()
    layers = hooked(model, model.encoder.layer, one_by_one(zoo))
    for layer, sides in enumerate(layers):
        before, after = map(torch.cat, sides)
        spectrum = torch.linalg.eigvalsh(after.T.cov())
        units = after / after.norm(dim=1, keepdim=True)
        cosines = (units @ units.T)[~torch.eye(len(units), dtype=torch.bool)]
        expected = {
            ("dimension", "effective"): spectrum.sum() ** 2 / spectrum.square().sum(),
            ("anisotropy", "mean_cosine"): cosines.mean(),
            ("influence", "turn"): 1 - torch.cosine_similarity(before, after).mean(),
            ("influence", "step"): ((after - before).norm(dim=1) / before.norm(dim=1)).mean(),
            ("massive", "largest"): after.abs().max(),
        }
        for key, value in expected.items():
            assert values(result, *key)[layer] == approx(float(value), rel=1e-4), key
        ratio = after.abs().max() / after.abs().median()
        assert values(result, "massive", "ratio")[layer] == approx(float(ratio), rel=0.005)
        cv = terrain.pentachoron_cv(after, samples=20_000)
        error = values(result, "token_pentachoron", "cv_se")[layer]
        assert values(result, "token_pentachoron", "cv")[layer] == approx(float(cv), abs=4 * error)
    means = [torch.stack([sample.mean(0) for sample in after]).numpy() for _, after in layers]
    assert values(result, "cka", "score") == approx([plain_cka(x, y) for x in means for y in means], abs=1e-5)
    assert values(result, "mutual_knn", "score") == approx([plain_knn(x, y) for x in means for y in means])
    assert all(row.layer != row.other_layer for row in result.rows("cka", "best"))


def test_a_wide_stream_far_from_the_origin_keeps_its_dimension():
    torch.manual_seed(0)
    tokens = 1000 + torch.randn(10, 50, 600) * torch.linspace(0, 1, 600) ** 4
    model = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Linear(600, 600))
    torch.nn.init.eye_(model[0].weight)
    spectrum = torch.linalg.eigvalsh(tokens.flatten(0, 1).double().T.cov())
    result = terrain.probe(model, data=tokens.split(3), metrics="dimension")
    expected = float(spectrum.sum() ** 2 / spectrum.square().sum())
    assert values(result, "dimension", "effective")[0] == approx(expected, rel=1e-4)


def test_neurons_silenced_by_a_bias_are_named_at_the_profiles_address(zoo):
    model = transformers.AutoModel.from_pretrained(zoo / "bert")
    model.encoder.layer[1].intermediate.dense.bias.data[[5, 17]] = -3  # GELU's output is not zero there
    result = terrain.probe(model, data=zoo / "texts.txt", metrics="firing")
    inputs = hooked(model, [layer.intermediate.dense for layer in model.encoder.layer], one_by_one(zoo))
    for row, (_, outputs) in zip(result.rows("firing", "rate"), inputs, strict=True):
        assert result.values(row) == approx((torch.cat(outputs) > 0).double().mean(0).tolist())
    (dead,) = terrain.summary(result)["dead_neurons"]
    assert {5, 17} <= {*next(place["indices"] for place in dead["places"] if place["layer"] == 1)}
    assert dead["excluded_rate"] == approx(3 / dead["tokens"], rel=0.01)
    on = ["tensor", "stack", "kind", "layer", "role"]
    weights = terrain.profile(model, metrics="sparsity").frame()[on].drop_duplicates()
    assert len(result.frame().merge(weights, on=on)) == result.table.num_rows


def test_a_gated_neuron_fires_by_its_gate_even_where_the_weights_are_fused(zoo):
    torch.manual_seed(0)
    config = transformers.Phi3Config(**TEXT, pad_token_id=0, eos_token_id=3)
    model = transformers.Phi3Model(config)
    fused = model.layers[0].mlp.gate_up_proj
    fused.weight.data[48 + 7] = 0  # its gate opens, and nothing comes through
    result = terrain.probe(model, data=tokenised(zoo), metrics="firing")
    ((_, outputs),) = hooked(model, [fused], one_by_one(zoo))
    expected = (torch.cat(outputs)[:, :48] > 0).double().mean(0)
    assert expected[7] > 0
    expected[7] = 0
    row = result.rows("firing", "rate")[0]
    assert row.role == "gate" and result.values(row) == approx(expected.tolist())


def test_a_massive_activation_is_found_with_its_coordinates(zoo):
    model = transformers.AutoModel.from_pretrained(zoo / "llama")

    def add(module, args, output):
        output[:, 2, [11, 4]] += torch.tensor([-300.0, 100.0])

    model.layers[1].mlp.register_forward_hook(add)
    (found,) = terrain.summary(terrain.probe(model, data=tokenised(zoo)))["massive_activations"]
    assert (found["dimensions"], found["layers"]) == ([11, 4], [1, 2])
    assert (found["largest"]["dimension"], found["largest"]["position"]) == (11, 2)
    assert found["largest"]["value"] == approx(300, abs=1)


@torch.no_grad()
def test_ablation_matches_a_model_without_the_layer(zoo):
    result = terrain.probe(zoo / "llama", data=zoo / "texts.txt", ablate=True)
    model, inputs = transformers.AutoModelForCausalLM.from_pretrained(zoo / "llama"), one_by_one(zoo)
    padded = terrain.probe(model, data=tokenised(zoo), metrics="ablation")
    layers = list(model.model.layers)

    def loss(kept):
        model.model.layers = torch.nn.ModuleList(kept)
        losses = [float(model(**each, labels=each["input_ids"], use_cache=False).loss) for each in inputs]
        return np.average(losses, weights=[each["input_ids"].numel() - 1 for each in inputs])

    increases = np.array([loss(layers[:n] + layers[n + 1 :]) for n in range(3)]) - loss(layers)
    for each in (result, padded):
        assert values(each, "ablation", "loss_increase") == approx(increases, abs=1e-5)
    (ranking,) = terrain.summary(result)["drop_candidates"]
    assert ranking["by"] == "ablation.loss_increase"
    assert [each["layer"] for each in ranking["layers"]] == np.argsort(increases).tolist()


def test_a_layer_that_does_nothing_is_the_first_to_drop(zoo):
    model = transformers.AutoModel.from_pretrained(zoo / "llama")
    for silenced in (model.layers[1].self_attn.o_proj, model.layers[1].mlp.down_proj):
        silenced.weight.data *= 0
    for ablate in (False, True):
        (ranking,) = terrain.summary(terrain.probe(model, data=tokenised(zoo), ablate=ablate))[
            "drop_candidates"
        ]
        assert ranking["layers"][0] == {"layer": 1, "value": 0}


def pairs_of(a, b, seed=0):
    sides = ([torch.tensor(layer, dtype=torch.float32) for layer in side] for side in (a, b))
    return terrain.LayerPairs(*sides, np.ones((len(a), len(b)), bool), seed)


@settings(max_examples=10)
@given(st.integers(13, 40), st.integers(2, 30), st.floats(0, 300), st.integers(0, 99))
def test_pair_metrics_match_their_definitions_in_shuffles_too(samples, width, offset, seed):
    rng = np.random.default_rng(seed)
    a = [
        (offset + rng.standard_normal((samples, width + n))).astype(np.float32).astype(float)
        for n in range(2)
    ]
    b = [
        (a[0][:, :2] * n + rng.standard_normal((samples, 2))).astype(np.float32).astype(float)
        for n in range(3)
    ]
    for metric, plain in ((cka, plain_cka), (mutual_knn, plain_knn)):
        *scores, best = metric.function(pairs_of(a, b, seed), shuffles=20)
        assert [each.value for each in scores] == approx([plain(x, y) for x in a for y in b], abs=1e-3)
        first, second = map(np.random.default_rng(seed).permutation, (samples, samples))
        turned = [(first, np.roll(second, -turn)) for turn in range(samples // 4)]
        orders = turned if metric is cka else [(slice(None), first), (slice(None), second)]
        for found, (of_a, of_b) in zip(best.values, orders, strict=False):
            assert found == approx(max(plain(x[of_a], y[of_b]) for x in a for y in b), abs=1e-3)


def test_the_best_of_many_unrelated_pairs_is_at_chance():
    rng = np.random.default_rng(0)
    for metric in (cka, mutual_knn):
        gaps, naive = [], []
        for seed in range(12):
            *scores, best = metric.function(pairs_of(*rng.standard_normal((2, 8, 40, 6)), seed))
            own = next(each for each in scores if each.layers == best.layers)
            gaps.append((best.value - best.chance) / best.chance_sd)
            naive.append((own.value - own.chance) / own.chance_sd)
        assert abs(np.mean(gaps)) < 1 and np.mean(naive) > 2


def test_rotations_have_the_spread_of_independent_shuffles():
    """Even where the samples are sorted, so that each is like the next."""
    rng = np.random.default_rng(0)
    a, b = ([rng.standard_normal((80, 6)).cumsum(0)] for _ in range(2))
    scores = [next(iter(cka.function(pairs_of(a, b, seed), shuffles=20))) for seed in range(40)]
    spread = (2 / (80 * 77)) ** 0.5  # exactly, over all permutations
    assert np.mean([each.chance_sd**2 for each in scores]) == approx(spread**2, rel=0.25)
    assert np.std([each.chance for each in scores]) == approx(spread / 20**0.5, rel=0.3)


def test_a_neuron_that_always_fires_is_counted_in_a_large_batch():
    tally = firing.function(terrain.Tap(None))
    before = torch.tensor([[1.0, -1.0, 1.0]]).repeat(512, 1)
    tally.add(terrain.Activations(before * torch.tensor([1, 1, 0]), before, torch.arange(512)))
    assert [*tally][-1].values.tolist() == [1, 0, 0]


def test_repeated_samples_in_one_order_are_no_agreement():
    """Such as class names for captions. Each side has two classes, which are unrelated to the other's."""
    rng = np.random.default_rng(0)
    a, b = ([rng.standard_normal((2, 6))[rng.integers(2, size=300)]] for _ in range(2))
    *_, best = mutual_knn.function(pairs_of(a, b, 0))
    assert best.value < best.chance + 3 * best.chance_sd
