from pathlib import Path

import pytest

from blockspec import BlockspecError
from blockspec.study.design import load_design
from tests.study.support import STUDY

VALID_STUDY = """\
base: pre-norm
variants:
  1.10: {norm: rms}
  no: sandwich-norm
seeds: 2
training: {lr: [1e-3, 3e-3], batch: 8}
"""


def create_design(**changes):
    return load_design(STUDY | changes)


def list_variant_names(**changes):
    return [variant.name for variant in create_design(**changes).variants]


def test_wirings_study_marks_post_norm_as_confounded():
    variants = load_design(Path(__file__).parents[2] / "studies" / "wirings.yaml").variants
    confounded_by_name = {variant.name: variant.confounded for variant in variants}
    assert confounded_by_name == {"pre": False, "post": True, "sandwich": False, "parallel": False}
    # Only the base has a description.
    assert [bool(variant.plan.description) for variant in variants] == [True, False, False, False]


def test_derived_changes_confound_and_qkv_fusion_does_not():
    variants = {
        "deep": {"block.norm_placement": "deepnorm", "final_norm": True},
        "post": {"block.norm_placement": "post", "final_norm": True, "attention.fused_qkv": False},
    }
    _, deep, post = create_design(variants=variants).variants
    assert deep.confounded and "initialisation" in [change.topic for change in deep.changes]
    assert not post.confounded and len(post.changes) == 2


def test_baseline_is_named_or_equals_the_base_or_is_added():
    assert list_variant_names(variants={"a": {"norm": "rms"}, "b": {"norm": "layer"}}) == ["b", "a"]
    assert list_variant_names(variants={"a": {"norm": "rms"}}) == ["base", "a"]
    assert list_variant_names(variants={"same": None}) == ["base", "same"]
    assert list_variant_names(baseline="post") == ["post", "pre"]


def test_grid_is_the_cartesian_product_of_keys_and_variants():
    assert list_variant_names(variants=None, grid={"norm": ["rms", "layer"], "ffn.gated": [False, True]}) == [
        "norm=layer, ffn.gated=false",
        "norm=rms, ffn.gated=false",
        "norm=rms, ffn.gated=true",
        "norm=layer, ffn.gated=true",
    ]
    assert list_variant_names(grid={"n_layers": [2, 3]})[2:] == ["post, n_layers=2", "post, n_layers=3"]


def test_budget_determines_step_count():
    def list_step_counts(budget):
        return [variant.steps for variant in create_design(budget=budget, variants={"deep": {"n_layers": 8}}).variants]

    assert list_step_counts(7) == [7, 7] and list_step_counts({"tokens": 6400}) == [100, 100]
    for variant in create_design(budget={"flops": 1e10}, variants={"deep": {"n_layers": 8}}).variants:
        assert variant.steps * 4 * variant.costs.training_flops == pytest.approx(1e10, rel=0.005)


@pytest.mark.parametrize(("match", "cost_attribute"), [("parameters", "parameters"), ("flops", "training_flops")])
def test_matching_scales_every_ffn_width(match, cost_attribute):
    variants = {
        "gated": {"ffn.gated": True},
        "deep": {"n_layers": 6},
        "own widths": {"block.order": [{"ffn": {"width": "1x"}}, "attention", {"ffn": {"width": 100}}]},
        "override": {"overrides": [{"layers": [0], "ffn": {"width": "16x"}}]},
        "experts": {"ffn.experts": {"count": 4, "active": 2}},
        "close": {"norm": "rms"},
    }
    base, *other_variants = create_design(base="pre-norm", variants=variants, match=match).variants
    for variant in other_variants:
        assert getattr(variant.costs, cost_attribute) == pytest.approx(getattr(base.costs, cost_attribute), rel=0.005)
        assert bool(variant.matching) == (variant.name != "close")
    assert not other_variants[0].confounded


def test_local_files_beside_the_study_take_precedence_over_built_in_names(tmp_path, monkeypatch):
    (tmp_path / "study" / "pre-norm").mkdir(parents=True)
    (tmp_path / "study" / "pre-norm" / "spec.yaml").write_text("{extends: post-norm, n_layers: 7}")
    (tmp_path / "study" / "recall").write_text("text")
    path = tmp_path / "study" / "study.yaml"
    path.write_text("{base: pre-norm, variants: {rms: {norm: rms}}, training: {data: recall}}")
    loaded = load_design(path)
    assert (loaded.base.spec.n_layers, loaded.training.data) == (7, str(tmp_path / "study" / "recall"))
    monkeypatch.chdir(path.parent)
    assert load_design("study.yaml").training.data == "./recall"
    assert create_design(training={"data": "./english"}).training.data == "./english"
    with pytest.raises(BlockspecError, match="hf://pre-norm/typo"):
        create_design(base="pre-norm/typo")


def test_paths_are_relative_to_the_study_and_set_applies_to_every_model(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: post-norm")
    study = (
        "base: {extends: mine.yaml}\nset: {n_layers: 1}\nvariants: {a: mine.yaml, b: macaron}\ntraining: {data: a.txt}"
    )
    (tmp_path / "study.yaml").write_text(study)
    loaded = load_design(tmp_path / "study.yaml")
    assert [(variant.name, variant.spec.n_layers) for variant in loaded.variants] == [("a", 1), ("b", 1)]
    assert loaded.training.data == str(tmp_path / "a.txt")


@pytest.mark.parametrize(
    "content",
    [
        VALID_STUDY.encode("utf-8-sig"),
        VALID_STUDY.encode("utf-16"),
        VALID_STUDY.replace("\n", "\r\n").encode(),
        VALID_STUDY.replace("rms", "RMSNorm").replace("1e-3", "'0.001'").replace("seeds: 2", "seeds: [0, 1]").encode(),
    ],
)
def test_study_file_accepts_encodings_line_endings_and_alternative_spellings(tmp_path, content):
    (tmp_path / "study.yaml").write_bytes(content)
    loaded = load_design(tmp_path / "study.yaml")
    assert [variant.name for variant in loaded.variants] == ["base", "1.10", "no"]
    assert (loaded.training.lr, loaded.seeds, loaded.variants[1].spec.norm.type) == ([1e-3, 3e-3], [0, 1], "rms")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("norm: rms", "norm: rsm", r"study.yaml:3:16: .*did you mean 'rms'"),
        ("norm: rms", "attention.num_heads: 2", r"study.yaml:3:10: .*did you mean 'heads'"),
        ("norm: rms", "attention.heads: 5", r"study.yaml:3:"),
        ("norm: rms", "causal: false", r"study.yaml:3:.*causal and masked losses are not comparable"),
        ("norm: rms", "vocab_size: 300", r"study.yaml:3:.*vocab"),
        ("norm: rms", "lr: 0.1", r"study.yaml:3:.*under `training`"),
        ("sandwich-norm", "sandwich-nrom", r"study.yaml:4:.*did you mean 'sandwich-norm'"),
        ("no:", "1.10:", "written twice, on lines 3 and 4"),
        ("1.10:", "base:", "name reserved for the unchanged base"),
        ("seeds: 2", "seeds: [1, 1]", "listed twice"),
        ("seeds: 2", "seeds: true", "expected a number"),
        ("seeds: 2", "seed: 2", "did you mean 'seeds'"),
        ("seeds: 2", "steps: 2", "under `budget`"),
        ("seeds: 2", "seeds: 1000", "limit of"),
        ("seeds: 2", "baseline: pre", "there is no variant 'pre'"),
        ("seeds: 2", "blockspec: 2", "format version 2"),
        ("seeds: 2", "budget: {steps: 1, tokens: 1}", "exactly one"),
        ("seeds: 2", "budget: {tokens: 1}", "0 steps"),
        ("seeds: 2", "set: {d_modl: 8}", r"study.yaml:5:7: .*did you mean 'd_model'"),
        ("seeds: 2", "grid: {ffn.activation: [relu, rleu]}", r"study.yaml:5:31: .*did you mean"),
        ("seeds: 2", "grid: {norm: [rms, layer]}", "which the grid would replace"),
        ("seeds: 2", "grid: {norm: rms}", "expected a list"),
        ("{norm: rms}", "{n_layers: 20}\n  x: {}\nmatch: flops\n#", "even with no FFN"),
        ("batch: 8", "batch_size: 8", "did you mean 'batch'"),
        ("batch: 8", "steps: 8", "under `budget`"),
        ("batch: 8", "length: 600", "max_positions is 512"),
        ("[1e-3, 3e-3]", "0,001", "a comma splits a number"),
        ("[1e-3, 3e-3]", "[0,001]", "greater than 0"),
        ("base: pre-norm", "extends: pre-norm", "base:"),
    ],
)
def test_errors_have_a_source_location_and_a_hint(tmp_path, old, new, message):
    (tmp_path / "study.yaml").write_text(VALID_STUDY.replace(old, new).replace("#\n  no: sandwich-norm", ""))
    with pytest.raises(BlockspecError, match=message):
        load_design(tmp_path / "study.yaml")
