"""A Spec as a Python object."""

import copy
import pickle

import numpy as np
import pytest

import blockspec
from blockspec.layers.attention import Attention
from blockspec.plan import make_plan
from blockspec.spec import Spec, SpecError, load_spec
from blockspec.spec.structure import Block, Step
from tests.random_specs import create_random_spec
from tests.spec.support import BASE, build_plan


def test_a_spec_can_be_built_from_sections_and_numpy_numbers():
    spec = Spec(
        vocab_size=np.int64(50),
        d_model=32,
        n_layers=2,
        attention=Attention(heads=4),
        block=Block(order=(Step(ffn={}, branch_scale=np.float32(0.5)), "attention")),
        overrides=[{"layers": range(1), "norm": "rms"}],
    )
    order = [{"ffn": {}, "branch_scale": 0.5}, "attention"]
    assert make_plan(spec) == build_plan(block={"order": order}, overrides=[{"layers": [0], "norm": "rms"}])


@pytest.mark.parametrize("seed", range(16))
def test_spec_round_trips_through_pickle_copy_and_dump(seed):
    spec = Spec.model_validate(create_random_spec(seed))
    copies = [pickle.loads(pickle.dumps(spec)), copy.deepcopy(spec), Spec(**spec.model_dump())]
    for restored in [*copies, Spec.model_validate_json(spec.model_dump_json())]:
        assert restored == spec and make_plan(restored) == make_plan(spec)


def test_spec_error_round_trips_through_pickle():
    with pytest.raises(SpecError) as caught:
        load_spec(BASE, ["norm=rsm"])
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_to_yaml_uses_short_forms():
    changes = ["position.theta=500000", "norm={type: rms}", "attention={bias: false, qk_norm: true}"]
    assert (
        load_spec("macaron", changes).to_yaml().split("max_positions: 512\n")[1]
        == """\
position: {type: rope, theta: 500000}
norm: rms
block:
  norm_placement: pre
  order:
    - ffn: {width: 2x}
      branch_scale: 0.5
    - attention
    - ffn: {width: 2x}
      branch_scale: 0.5
attention: {heads: 4, bias: false, qk_norm: true}
"""
    )


def test_repr_shows_only_what_was_written():
    assert repr(Spec(**BASE)) == "Spec(attention={'heads': 4}, vocab_size=50, d_model=32, n_layers=2)"


def test_repr_html_matches_describe():
    spec = load_spec("macaron")
    assert "macaron" in spec._repr_html_() and spec._repr_html_() == blockspec.describe(spec)._repr_html_()
