"""A small base spec, and helpers that load it and inspect the result."""

import pytest

from blockspec.plan import make_plan
from blockspec.spec import SpecError, load_spec

BASE = {"vocab_size": 50, "d_model": 32, "n_layers": 2, "attention": {"heads": 4}}
BASE_TEXT = "vocab_size: 50\nd_model: 32\nn_layers: 2\nattention: {heads: 4}\n"


def write_spec(directory, text, name="model.yaml"):
    (path := directory / name).write_text(text, encoding="utf-8")
    return path


def build_plan(*changes, **keys):
    return make_plan(load_spec(BASE | keys, changes))


def load_problems(source, *changes):
    with pytest.raises(SpecError) as caught:
        load_spec(source, changes)
    return caught.value.problems


def get_text_at_caret(problem):
    return problem.location.text[problem.location.column - 1 :]


def find_sublayers(stack, name):
    return [branch.sublayer for layer in stack.layers for branch in layer.branches if branch.name == name]
