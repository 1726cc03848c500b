import numpy as np
import pytest
import transformers

import terrain
from support import BERT_NAMES, bert_weights, gaussian, key, save_bert


def planted(name, index, value):
    def plant(weights):
        weights[name][index] = value(weights[name]) if callable(value) else value

    return plant


def copied_layer(weights):
    weights |= {key(4, role): weights[key(1, role)] for role in BERT_NAMES}


NORM = "encoder.layer.2.output.LayerNorm.weight"
DEFECTS = [
    ("nonfinite", key(1, "q"), planted(key(1, "q"), (3, 3), np.nan)),
    ("nonfinite", NORM, planted(NORM, 0, np.inf)),
    ("fp16 overflow", key(0, "o", "bias"), planted(key(0, "o", "bias"), 0, 7e4)),
    ("dead neurons", key(2, "up"), planted(key(2, "up"), [4, 9], 0)),
    ("dead heads", key(3, "v"), planted(key(3, "v"), slice(16, 32), 0)),
    ("dead heads", key(3, "o"), planted(key(3, "o"), (slice(None), slice(48, 64)), 0)),
    ("duplicated neurons", key(5, "up"), planted(key(5, "up"), 7, lambda w: w[2])),
    ("duplicated layers", key(4, "q"), copied_layer),
    (
        "rank collapse",
        key(2, "k"),
        planted(key(2, "k"), ..., 0.04 * gaussian(64, 2) @ gaussian(2, 64, seed=1)),
    ),
    ("stray layer", key(3, "down"), planted(key(3, "down"), ..., lambda w: 10 * w)),
]


@pytest.mark.parametrize(("kind", "tensor", "plant"), DEFECTS, ids=[defect[0] for defect in DEFECTS])
def test_a_planted_defect_is_the_only_finding(kind, tensor, plant, command):
    weights = bert_weights(layers=6)
    plant(weights)
    outcome = command("profile", save_bert("m", weights), "--json")
    assert outcome.status == 0
    assert [(finding["kind"], finding["tensor"]) for finding in outcome.json["findings"]] == [(kind, tensor)]
    strict = command("profile", "m", "--fail-on-findings")
    assert strict.status == 4 and tensor in strict.out


def test_a_healthy_model_passes(command):
    assert command("profile", save_bert("m", bert_weights(layers=6)), "--fail-on-findings").status == 0


def test_the_untrained_control_is_the_librarys_initialisation(command):
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4, "vocab_size": 50}
    model = transformers.T5Model(transformers.T5Config(**sizes))
    for parameter in model.parameters():
        parameter.data *= 50
    model.save_pretrained("t5")
    trained = terrain.profile("t5", metrics="spectrum")
    outcome = command("profile", "t5", "--untrained", "--metrics", "spectrum", "--json")
    assert "GB of memory" in outcome.err and outcome.json["path"] != str(trained.path)
    norms = [
        row.value
        for row in terrain.read(outcome.json["path"]).rows("spectrum", "frobenius_norm")
        if row.role == "q"
    ]
    assert norms == pytest.approx([64 * (64 * 16) ** -0.5] * 6, rel=0.05)  # T5 draws Q with this sd
