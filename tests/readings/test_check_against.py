"""`check --against`: what differs from a base, and what only seems to."""

import numpy as np
import pytest

import terrain
from readings.small_llama import (
    CONFIG,
    GAIN,
    HEAD,
    HEALTHY,
    TABLE,
    UP,
    checked,
    named,
    saved,
    with_value,
    without,
)
from support import gaussian, save


def test_an_ignored_finding_does_not_excuse_a_change():
    base = saved("base", HEALTHY)
    for kind, weight in (("runaway", gaussian(96, 64) / 20), ("outlier", with_value(50)(HEALTHY[UP]))):
        assert checked(HEALTHY | {UP: weight}, against=base, only_changed=[], ignore=kind) == [
            ("changed", UP)
        ]


def test_changes_from_a_base_are_held_to_what_was_allowed(command):
    base, tuned = saved("base", HEALTHY), HEALTHY | {UP: 1.01 * HEALTHY[UP], GAIN: HEALTHY[GAIN] + 1e-4}
    assert not checked(tuned, against=base)
    assert checked(tuned, against=base, only_changed="*.mlp.*") == [("changed", GAIN)]
    assert not checked(tuned, against=base, only_changed="*.mlp.*, *layernorm*")
    assert checked(HEALTHY | {UP: gaussian(96, 64) / 20}, against=base) == [("runaway", UP)]
    assert checked(HEALTHY | {"score.weight": gaussian(2, 64)}, against=base) == [("extra", "score.weight")]
    assert checked(HEALTHY | {HEAD: gaussian(208, 64) / 20}, against=base) == [("reshaped", HEAD)]
    half = {name: w.astype(np.float16) for name, w in HEALTHY.items()}
    assert not checked(half, against=base, only_changed=[])
    assert "--against" in command("check", "m", "--only-changed", "*").complaint


TIED = CONFIG | {"tie_word_embeddings": True}


@pytest.mark.parametrize("names", [[TABLE], [TABLE, HEAD]])
@pytest.mark.parametrize("config", [TIED, None])
def test_a_tied_model_may_be_saved_under_its_head_alone(names, config):
    layers = {name: w for name, w in HEALTHY.items() if name not in (TABLE, HEAD)}
    base = save("base", layers | dict.fromkeys(names, HEALTHY[TABLE]), TIED)
    same = save("same", layers | {HEAD: HEALTHY[TABLE]}, config)
    assert not terrain.check(same, against=base, only_changed=[]).findings
    assert not terrain.check(base, against=same, only_changed=[]).findings
    moved = save("moved", layers | {HEAD: 1.1 * HEALTHY[TABLE]}, config)
    assert named(terrain.summary(terrain.check(moved, against=base, only_changed=[]))) == [("changed", HEAD)]


def test_the_head_does_not_stand_in_for_the_table_of_an_untied_base():
    found = terrain.check(save("m", without(TABLE), TIED), against=saved("base", HEALTHY))
    assert named(terrain.summary(found)) == [("missing", TABLE)]
