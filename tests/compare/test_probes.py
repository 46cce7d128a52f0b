"""Check probes against published results on activations and gradients at initialisation."""

import json
from dataclasses import replace

import pytest
import torch

import blockspec
from blockspec.compare import probes
from blockspec.model import open_model
from blockspec.weights import Tensor
from tests.random_specs import create_random_spec

NARROW_CHANGES = {"d_model": 32, "attention.heads": 2}


@pytest.fixture
def xiong_probe(monkeypatch):
    """Xiong et al. 2020: one head, d x d Xavier matrices, ReLU, Gaussian inputs, and zero query and key weights."""

    def build_with_uniform_attention(spec, **options):
        module = blockspec.build(spec, **options)
        for name, parameter in module.named_parameters():
            if name.endswith((".q.weight", ".k.weight")):
                torch.nn.init.zeros_(parameter)
        return module

    def run_probe(placement, depth):
        spec = {"d_model": 64, "n_layers": depth, "causal": False, "attention": {"heads": 1}, "init": "xavier"}
        spec |= {"ffn": {"width": "1x", "activation": "relu"}, "block": {"norm_placement": placement}}
        return blockspec.probe(spec | {"final_norm": placement == "pre"}, seeds=5, length=16)

    monkeypatch.setattr(probes, "build", build_with_uniform_attention)
    return run_probe


def test_xiong_hidden_state_norms(xiong_probe):
    sums = [branch.sum.median**2 for branch in xiong_probe("post", 8).branches if branch.name.endswith("ffn")]
    assert sum(sums) / len(sums) == pytest.approx(1.5, rel=0.05)
    for depth, layer in enumerate(xiong_probe("pre", 12).layers, 1):
        assert 1 + depth / 2 <= layer.stream.high**2 and layer.stream.low**2 <= 1 + 3 * depth / 2


def test_xiong_last_gradient_is_flat_in_depth_for_post_norm_and_falls_for_pre_norm(xiong_probe):
    def compute_gradient_ratio(placement):
        shallow, deep = (xiong_probe(placement, depth).branches[-1].output_gradient.median for depth in (6, 24))
        return deep / shallow

    assert compute_gradient_ratio("post") == pytest.approx(1, rel=0.2)
    assert compute_gradient_ratio("pre") == pytest.approx((6 / 24) ** 0.5, rel=0.2)


def test_xiong_gradient_grows_towards_the_output_for_post_norm_and_is_nearly_flat_for_pre_norm():
    def measure_decoder_gradients(placement):
        spec = {"vocab_size": 1000, "d_model": 128, "n_layers": 6, "encoder": {"n_layers": 6}, "position": "sinusoidal"}
        spec |= {"attention": {"heads": 4}, "ffn": {"width": "2x", "activation": "relu"}}
        spec |= {"init": {"type": "xavier", "std": 128**-0.5}, "embedding": {"scale": "sqrt_d_model"}}
        result = blockspec.probe(spec | {"block": {"norm_placement": placement}}, length=24)
        return [branch.output_gradient.median for branch in result.branches if branch.name.endswith("ffn")][6:]

    post, pre = measure_decoder_gradients("post"), measure_decoder_gradients("pre")
    assert post == sorted(post) and post[-1] > 4 * post[0]
    assert max(pre) < 2 * min(pre)


def test_deepnorm_bounds_the_update_where_post_norm_does_not():
    def compute_update_ratio(name):
        shallow, deep = (
            blockspec.probe(
                name, changes=NARROW_CHANGES | {"init": "xavier", "n_layers": depth}, length=16
            ).matrix_update.median
            for depth in (2, 32)
        )
        return deep / shallow

    assert compute_update_ratio("deepnorm") == pytest.approx(1, rel=0.2)
    assert compute_update_ratio("post-norm") > 16


def test_sandwich_norm_bounds_branch_outputs():
    def measure_branch_rms(name, std):
        result = blockspec.probe(name, changes=NARROW_CHANGES | {"init.std": std}, seeds=1, length=16)
        return [branch.write.median for branch in result.branches]

    assert measure_branch_rms("sandwich-norm", 0.1) + measure_branch_rms("sandwich-norm", 10) == pytest.approx(
        [1] * 16, rel=0.01
    )
    assert min(measure_branch_rms("pre-norm", 10)) > 1000 * max(measure_branch_rms("pre-norm", 0.1))


def test_no_skip_connection_causes_rank_collapse_and_vanishing_query_gradient():
    changes = NARROW_CHANGES | {"n_layers": 16, "causal": False, "head": "masked_lm"}
    with_skip, without_skip = (
        blockspec.probe("pre-norm", changes=changes | {"block.skip_scale": skip_scale}, length=16)
        for skip_scale in (1, 0)
    )
    assert with_skip.layers[-1].diversity.low > 0.1 and without_skip.layers[-1].diversity.high < 1e-5
    assert without_skip.layers[-1].query_gradient.high < 1e-4 * with_skip.layers[-1].query_gradient.low


def test_gradient_vanishes_without_skip_connection_or_norms():
    changes = NARROW_CHANGES | {"n_layers": 16, "block.norm_placement": "none"}
    with_skip, without_skip = (
        blockspec.probe("pre-norm", changes=changes | {"block.skip_scale": skip_scale}, length=16)
        for skip_scale in (1, 0)
    )
    assert without_skip.layers[0].gradient.high < 1e-20 < 0.1 < with_skip.layers[0].gradient.low


@pytest.mark.parametrize("seed", range(24))
def test_any_architecture_can_be_probed(seed):
    plan, result = (
        open_model(create_random_spec(seed)).plan,
        blockspec.probe(create_random_spec(seed), seeds=1, length=8),
    )
    assert len(result.layers) == sum(len(stack.layers) for stack in plan.stacks)
    assert all(0 < layer.gradient.median <= result.gradient.median * (1 + 1e-9) < 1e9 for layer in result.layers)
    assert all(branch.write.median > 0 and branch.output_gradient.median > 0 for branch in result.branches)
    assert result.update.median > 0


def test_probe_is_deterministic_and_ignores_trained_weights():
    source = open_model("pre-norm", NARROW_CHANGES)
    zeros = {
        name: Tensor.from_array(torch.zeros(parameter.shape).numpy())
        for name, parameter in source.plan.parameters.items()
    }
    with torch.no_grad():
        repeated = blockspec.probe(replace(source, open_weights=lambda: zeros), seeds=2)
    assert blockspec.probe(source, seeds=2) == repeated
    assert repeated.update.low < repeated.update.high


def test_overflow_is_reported_without_raising():
    changes = NARROW_CHANGES | {"block.skip_scale": 1e6, "block.norm_placement": "none"}
    comparison = blockspec.compare_models("pre-norm", changes=changes, probe=True, seeds=1)
    assert "overflow" in str(comparison) and "overflow" in comparison.to_html()
    [model] = json.loads(json.dumps(comparison.to_json(), allow_nan=False))["models"]
    assert model["probe"]["layers"][-1]["stream"]["median"] is None


def test_probe_rejects_model_exceeding_memory():
    with pytest.raises(blockspec.BlockspecError, match="GB of memory"):
        blockspec.probe("palm-540b")
