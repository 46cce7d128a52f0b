"""Coverage of the random specs, which limits the coverage of the property tests."""

from collections import defaultdict
from typing import Literal, get_args, get_origin

import pytest

from blockspec.fields import Section
from blockspec.layers.ffn import ACTIVATIONS
from blockspec.plan import make_plan
from blockspec.spec import Spec, load_spec
from blockspec.spec.structure import Fragment
from tests.random_specs import create_random_spec


@pytest.fixture(scope="module")
def specs():
    return [Spec.model_validate(create_random_spec(seed)) for seed in range(150)]


def iterate_annotations(annotation):
    yield annotation
    for argument in get_args(annotation):
        yield from iterate_annotations(argument)


def get_declaration(section, name):
    """Return the name of the class that declares the key `name`, and `name`."""
    return next(base for base in reversed(section.__mro__) if name in getattr(base, "model_fields", ())).__name__, name


def collect_declared_choices(section, choices_by_key):
    for name, field in section.model_fields.items():
        if get_declaration(section, name) not in choices_by_key:
            annotations = list(iterate_annotations(field.annotation))
            choices_by_key[get_declaration(section, name)] = {
                choice for nested in annotations if get_origin(nested) is Literal for choice in get_args(nested)
            }
            for nested in annotations:
                if isinstance(nested, type) and issubclass(nested, Section):
                    collect_declared_choices(nested, choices_by_key)
    return choices_by_key


def collect_used_values(value, used):
    if isinstance(value, Section):
        for name in value.model_fields_set:
            used[get_declaration(type(value), name)].append(getattr(value, name))
            collect_used_values(getattr(value, name), used)
    elif isinstance(value, list):
        for item in value:
            collect_used_values(item, used)


def test_random_specs_cover_every_key_and_choice(specs):
    used = defaultdict(list)
    collect_used_values(specs, used)
    keys = collect_declared_choices(Fragment, {})
    assert set(keys) - set(used) == {("Fragment", "blockspec"), ("Fragment", "extends")}
    unused = {
        (key, choice) for key, choices in keys.items() for choice in choices if used[key] and choice not in used[key]
    }
    covered_elsewhere = {(("Head", "activation"), choice) for choice in ("gelu_tanh", "relu", "relu2", "silu")}
    covered_elsewhere |= {(("HeadTransform", "activation"), choice) for choice in (*ACTIVATIONS, "none")}
    assert unused - covered_elsewhere <= {(("SharedLayers", "pattern"), "consecutive")}


def test_random_specs_cover_every_head_alignment_and_model_shape(specs):
    plans = [make_plan(spec) for spec in specs]
    assert {attention.head_dim % 16 for plan in plans for attention in plan.stack.attentions} == {0, 8, 12}
    shapes = {(plan.stack.causal, plan.stack.vocab_size is None, plan.encoder is not None) for plan in plans}
    assert len(shapes) == 5


def test_random_specs_round_trip_through_yaml(specs, tmp_path):
    for spec in specs:
        (file := tmp_path / "spec.yaml").write_text(spec.to_yaml(), encoding="utf-8")
        restored = load_spec(file)
        assert make_plan(restored) == make_plan(spec), spec.to_yaml()
        assert (restored.name, restored.description) == (spec.name, spec.description)
