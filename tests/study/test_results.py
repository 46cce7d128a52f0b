import numpy as np
import pytest

from blockspec.model import open_model
from blockspec.study.format_1 import hash_format_1_architecture
from blockspec.study.history import EvaluationPoint, History
from blockspec.study.results import VariantResult, compute_contrast
from blockspec.study.statistics import compute_t_quantile


def create_histories(*losses):
    return [History(1, [EvaluationPoint(1, None, loss or 0.0)], diverged=loss is None) for loss in losses]


def create_variant_result(*losses):
    return VariantResult(None, {1e-3: create_histories(*losses)})


@pytest.mark.parametrize(
    ("confidence", "degrees_of_freedom", "expected"),
    [(0.95, 1, 12.706), (0.95, 2, 4.303), (0.95, 3, 3.182), (0.99, 4, 4.604), (0.95, 9, 2.262), (0.95, 1000, 1.962)],
)
def test_t_quantile_matches_tabulated_values(confidence, degrees_of_freedom, expected):
    assert compute_t_quantile(confidence, degrees_of_freedom) == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    ("name", "released_digest"),
    [
        ("pre-norm", "b5844fa4e025165a"),
        ("gpt2", "64db91a298ea9b0c"),
        ("llama-3-8b", "57e7113cf24a60e3"),
        ("mixtral-8x7b", "7c0bb9bcd64aba20"),
        ("gemma-2-2b", "fea9deb66f1fc270"),
    ],
)
def test_format_1_architecture_digest_matches_release_0_1_0(name, released_digest):
    assert hash_format_1_architecture(open_model(name).plan).startswith(released_digest)


def test_pairing_removes_between_seed_variance():
    contrast = compute_contrast(create_variant_result(0.9, 1.89, 2.91), create_variant_result(1, 2, 3), 1)
    assert contrast.verdict == "better"
    assert (contrast.mean, contrast.high - contrast.mean) == pytest.approx((-0.1, 4.303 * 0.01 / 3**0.5), abs=1e-5)


@pytest.mark.parametrize(
    ("variant_losses", "baseline_losses", "verdict"),
    [
        ((1.1, 2.11), (1, 2), "worse"),
        ((1.1, 1.95), (1, 2), "no clear difference"),
        ((1, 2), (1, 2), "identical"),
        ((1,), (2,), "one seed cannot tell"),
        ((0.1, None), (1, 2), "diverged"),
        ((1, 2), (1, None), "the baseline diverged"),
    ],
)
def test_contrast_verdicts(variant_losses, baseline_losses, verdict):
    assert (
        compute_contrast(create_variant_result(*variant_losses), create_variant_result(*baseline_losses), 1).verdict
        == verdict
    )


def test_familywise_false_positive_rate_is_about_5_percent():
    false_positive_count = 0
    for baseline, *variants in np.random.default_rng(0).normal(2, 0.1, (600, 7, 3)).tolist():
        false_positive_count += any(
            compute_contrast(create_variant_result(*losses), create_variant_result(*baseline), 6).verdict
            != "no clear difference"
            for losses in variants
        )
    assert 0.02 < false_positive_count / 600 < 0.07


def test_best_lr_excludes_diverged_runs():
    result = VariantResult(
        None, {1e-3: create_histories(3, 3), 1e-2: create_histories(2, 2.2), 1e-1: create_histories(1, None)}
    )
    assert (result.lr, result.loss, result.lr_at_edge) == (1e-2, 2.1, False)
    assert VariantResult(None, {1e-3: create_histories(3), 1e-2: create_histories(2)}).lr_at_edge
