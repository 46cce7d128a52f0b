import numpy as np
import pytest
import torch

import blockspec
from blockspec.errors import BlockspecError
from blockspec.quantize import calibration
from blockspec.quantize.allocation import allocate_formats, list_candidate_formats
from blockspec.quantize.formats import QuantizedModel
from blockspec.quantize.quantizing import quantize_round_to_nearest
from blockspec.quantize.sensitivity import SensitivityEstimator
from tests.quantize.support import SPECS, create_source, create_token_ids, quantize_source
from tests.support import compute_relative_error


def compute_output(source, weights=None):
    ids = torch.tensor(create_token_ids(16, 64))
    inputs = ids if source.plan.stack.vocab_size else torch.randn(4, 9, 64, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        module = blockspec.build(source, weights=weights)
        return module(inputs, **({"decoder_input_ids": ids} if source.plan.encoder else {}))


def compute_kl_divergence(source, weights):
    log_p, log_q = compute_output(source).log_softmax(-1), compute_output(source, weights).log_softmax(-1)
    return float((log_p.exp() * (log_p - log_q)).sum(-1).mean())


@pytest.mark.parametrize("name", SPECS)
def test_folded_smoothing_preserves_the_output(name, tmp_path):
    source = create_source(name)
    result, before = quantize_source(source, "int8", tmp_path), source.resolve_weights()
    assert any(not np.array_equal(tensor.read(), before[key].read()) for key, tensor in result.float_weights.items())
    assert compute_relative_error(compute_output(source, result.float_weights), compute_output(source)) < 1e-5


@pytest.mark.parametrize("name", ["llama", "bert", "encoder-decoder"])
def test_calibration_has_less_error_than_round_to_nearest_at_equal_size(name, tmp_path):
    source = create_source(name)
    baseline = quantize_round_to_nearest(source, source.resolve_weights(), "int4", tmp_path)
    formats, baseline_divergence = baseline.formats, compute_kl_divergence(source, baseline.weights)
    calibrated = quantize_source(source, "int4", tmp_path, bits=4)
    assert calibrated.formats == formats
    assert compute_kl_divergence(source, calibrated.weights) < 0.8 * baseline_divergence


def test_sensitivity_estimate_is_a_close_upper_bound_on_kl_divergence(tmp_path):
    """The estimate ignores error correction and damps correlations, so it is too high."""
    source = create_source("gpt")
    unquantized = QuantizedModel(tmp_path, dict(source.resolve_weights()))
    candidates = list_candidate_formats(source.plan, unquantized, "int4", allow_per_row=False)
    estimator = SensitivityEstimator(source, unquantized, candidates, quantizes_inputs=False)
    estimator.estimate_losses(calibration.build_batch(source.plan, calibration.create_random_rows(source.plan), 0))
    predicted = sum(estimator.losses[name][formats[0]] for name, formats in candidates.items())
    assert 1 < predicted / compute_kl_divergence(source, quantize_source(source, "int4", tmp_path, bits=4).weights) < 3


def test_allocation_favours_sensitive_matrices_and_the_loss_target_overrides_the_default_budget(tmp_path):
    plan, weights = create_source("gpt").plan, dict(create_source("gpt").resolve_weights())
    candidates = list_candidate_formats(plan, QuantizedModel(tmp_path, weights), "int4", allow_per_row=False)
    sensitive_name = "layers.1.ffn.down.weight"

    def allocate_with_losses(sensitive_loss, other_loss, bits):
        losses = {
            name: {formats[0]: sensitive_loss if name == sensitive_name else other_loss, formats[1]: 1e-9}
            for name, formats in candidates.items()
        }
        return allocate_formats(plan, weights, "int4", candidates, losses, bits)

    def compute_mean_bits(formats):
        sizes = {name: plan.parameters[name].size for name in candidates}
        bit_counts = (
            size * formats[name].get_bits_per_weight(plan.parameters[name].shape[1]) for name, size in sizes.items()
        )
        return sum(bit_counts) / sum(sizes.values())

    assert allocate_with_losses(1e-2, 1e-4, 5)[sensitive_name].bits == 8
    assert compute_mean_bits(allocate_with_losses(1, 1, 5.5)) <= 5.5
    assert compute_mean_bits(allocate_with_losses(1, 1, None)) > 8


def test_more_bits_reduce_kl_divergence(tmp_path):
    source = create_source("llama")
    divergences = [
        compute_kl_divergence(source, quantize_source(source, "int4", tmp_path, bits).weights) for bits in (4, 6, 9)
    ]
    assert divergences[0] > 1.5 * divergences[1] > 10 * divergences[2]


def encode_bytes(texts, length):
    return [list(text.encode())[:length] for text in texts]


def test_rows_are_sampled_from_the_whole_calibration_text(tmp_path):
    (file := tmp_path / "text.txt").write_text("a " * 100_000 + "b " * 100_000, "utf-8")
    rows = calibration.tokenize_calibration_rows(create_source("gpt").plan, file, encode_bytes, 4096)
    assert rows.size == 4096
    assert [set(bytes(row.tolist())) for row in (rows[0], rows[-1])] == [set(b"a "), set(b"b ")]


@pytest.mark.parametrize(
    ("calibration_input", "encoder", "message"),
    [
        ("missing.txt", encode_bytes, "cannot read"),
        (["too short"], encode_bytes, "at least 256 tokens"),
        ([], encode_bytes, "at least 256 tokens"),
        (["text " * 500], None, "no tokenizer"),
        ([[200] * 300], None, "from 0 to 199"),
        ([[0.5] * 300], None, "integers"),
    ],
)
def test_invalid_calibration_is_rejected(calibration_input, encoder, message):
    with pytest.raises(BlockspecError, match=message):
        calibration.tokenize_calibration_rows(create_source("gpt").plan, calibration_input, encoder, 4096)


def test_default_text_shares_no_ngram_with_the_parity_text():
    from importlib.resources import files

    def collect_ngrams(text):
        words = text.lower().split()
        return {tuple(words[start : start + 6]) for start in range(len(words) - 5)}

    parity_text = files("blockspec.parity").joinpath("passage.txt").read_text("utf-8")
    assert not collect_ngrams(parity_text) & collect_ngrams(calibration.read_default_text())


@pytest.mark.parametrize("causal", [False, True])
def test_pooled_sensitivity_batch_has_phrases_with_special_tokens(causal):
    rows = np.array([[101, *range(7), 102], [101, *range(10, 17), 102]])
    batch = calibration.build_sensitivity_batch(create_source("embedder", causal=causal).plan, rows, 0)
    assert batch["input_ids"].tolist() == [[101, start, start + 1, start + 2, 102] for start in (0, 3, 10, 13)]
    assert batch["pair_mask"][:, 0].sum(dim=1).tolist() == [1, 5, 1, 5]
    assert (
        calibration.build_sensitivity_batch(create_source("bert").plan, rows, 0)["input_ids"].tolist() == rows.tolist()
    )
