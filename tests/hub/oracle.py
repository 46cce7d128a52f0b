"""Compare a module or an export with transformers, which runs each row separately and unpadded."""

import numpy as np
import torch

import blockspec
from tests.support import compute_relative_error

TOLERANCE = 1e-4


def create_random_rows(seed=0, lengths=(13, 6), vocab_size=60):
    generator = np.random.default_rng(seed)
    return [generator.integers(4, vocab_size, length).tolist() for length in lengths]


def pad_rows(rows, side):
    ids, mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
    for index, row in enumerate(rows):
        token_slice = slice(0, len(row)) if side == "right" else slice(-len(row), None)
        ids[index, token_slice], mask[index, token_slice] = row, 1
    return ids, mask


def build_batch(model, rows, side):
    """Return padded inputs. The decoder input is each row reversed and, except for a classifier, one token shorter."""
    inputs = dict(zip(("input_ids", "attention_mask"), pad_rows(rows, side), strict=True))
    if model.config.is_encoder_decoder:
        is_classifier = "SequenceClassification" in type(model).__name__  # it needs a position for each input token
        decoder_batch = pad_rows([row[::-1] if is_classifier else row[:0:-1] for row in rows], side)
        inputs |= dict(zip(("decoder_input_ids", "decoder_attention_mask"), decoder_batch, strict=True))
    if getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = inputs["input_ids"] % 2
    return inputs


@torch.no_grad()
def run_reference(model, row):
    inputs = {name: torch.from_numpy(value) for name, value in build_batch(model, [row], "right").items()}
    output = model(**inputs)
    if "start_logits" in output:
        return torch.stack([output.start_logits[0], output.end_logits[0]], dim=-1).numpy()
    logits = output[0][0].numpy()
    return logits[:, None] if type(model).__name__ == "ElectraForPreTraining" else logits


def make_module_runner(module):
    @torch.no_grad()
    def run(**inputs):
        return module(**{name: torch.from_numpy(value) for name, value in inputs.items()}).numpy()

    return run


def compute_output_error(actual, expected):
    """Return the larger relative error with and without each position's mean, which can mask an error."""
    if expected.shape[-1] < 16:
        return compute_relative_error(actual, expected)
    centred = (values - values.mean(-1, keepdims=True) for values in (actual, expected))
    return max(compute_relative_error(*centred), compute_relative_error(actual, expected))


def compute_padded_error(run, model, rows, expected=None):
    """Return the maximum error over `rows`, with left and right padding."""
    expected, errors = expected or [run_reference(model, row) for row in rows], []
    for side in ("left", "right"):
        inputs = build_batch(model, rows, side)
        masks = inputs.get("decoder_attention_mask", inputs["attention_mask"])
        for output, mask, expected_output in zip(run(**inputs), masks, expected, strict=True):
            errors.append(compute_output_error(output[mask == 1] if output.ndim == 2 else output, expected_output))
    return np.max(errors)


@torch.no_grad()
def compute_cached_error(module, model, row):
    """Return the error when `row` is fed through a cache as two chunks, and then one token at a time."""
    inputs = {name: torch.from_numpy(value) for name, value in build_batch(model, [row], "right").items()}
    decoder_input_name = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    cache, length = blockspec.Cache(), inputs[decoder_input_name].shape[1]
    fixed_inputs = {"input_ids": inputs["input_ids"]}
    chunks = inputs[decoder_input_name].split([5, 3, *[1] * (length - 8)], dim=1)
    logits = torch.cat([module(**fixed_inputs | {decoder_input_name: chunk}, cache=cache) for chunk in chunks], dim=1)
    return compute_output_error(logits[0].numpy(), run_reference(model, row))


def generate_greedy(model, row, token_count):
    """Generate `token_count` tokens without transformers' cache, stop tokens or logits processors."""
    start = [model.config.decoder_start_token_id] if model.config.is_encoder_decoder else row
    generated_ids = []
    for _ in range(token_count):
        ids = torch.tensor([start + generated_ids])
        inputs = (
            {"input_ids": torch.tensor([row]), "decoder_input_ids": ids} if start is not row else {"input_ids": ids}
        )
        with torch.no_grad():
            generated_ids.append(int(model(**inputs).logits[0, -1].argmax()))
    return generated_ids
