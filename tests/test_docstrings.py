"""Public names carry an example, and those of the geometry run as they stand."""

import doctest
import inspect

import numpy as np
import pytest

import terrain
from terrain import kit
from terrain_plugins import report

PUBLIC = {name: getattr(terrain, name) for name in terrain.__all__ if not name.startswith("_")}
FUNCTIONS = {name: value for name, value in PUBLIC.items() if inspect.isfunction(value)}
GEOMETRY = [
    n for n, f in FUNCTIONS.items() if f.__module__.startswith("terrain.algebra") and ">>>" in f.__doc__
]


def test_every_public_function_has_an_example():
    assert not [
        name for name, f in FUNCTIONS.items() if "Example:" not in f.__doc__ and ">>>" not in f.__doc__
    ]


@pytest.mark.parametrize("name", GEOMETRY)
def test_the_example_gives_what_it_shows(name):
    example = doctest.DocTestParser().get_doctest(
        FUNCTIONS[name].__doc__, {"terrain": terrain, "np": np}, name, "", 0
    )
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed


@pytest.mark.parametrize("package", [terrain, kit, report])
def test_every_public_signature_can_be_read(package):
    """Notebooks and mocks read them, which evaluates the annotations."""
    public = [getattr(package, name) for name in package.__all__]
    classes = [each for each in public if inspect.isclass(each) and not issubclass(each, Exception | dict)]
    members = [member for each in classes for name, member in vars(each).items() if not name.startswith("_")]
    getters = [getattr(member, "fget", None) or getattr(member, "func", member) for member in members]
    unreadable = []
    for each in [*classes, *filter(inspect.isfunction, [*public, *getters])]:
        try:
            inspect.signature(each)
        except NameError:
            unreadable.append(each.__qualname__)
    assert not unreadable
