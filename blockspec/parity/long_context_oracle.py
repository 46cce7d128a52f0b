"""Record the PyTorch module's expected outputs for `long_context`."""

from collections.abc import Sequence

import numpy as np
import torch

from blockspec.nn import Cache, Transformer
from blockspec.ops.operations import Attend
from blockspec.parity.expected import Arrays, ExpectedOutputs
from blockspec.parity.long_context import build_encoder_inputs, split_calls
from blockspec.parity.oracle import use_exact_inference


def record_long_context(
    model: Transformer, expected: ExpectedOutputs, extra_inputs: Sequence[str], cache_length: int
) -> Arrays:
    device = next(value.device for value in model.parameters() if not value.is_meta)
    encoder_inputs = {
        name.replace("hidden_states", "input_ids"): torch.as_tensor(value, device=device)
        for name, value in build_encoder_inputs(model.plan.interface, expected, extra_inputs).items()
    }
    first_ids, *later_ids = split_calls(expected)
    ids_name, cache = "decoder_input_ids" if encoder_inputs else "input_ids", Cache()

    def decode_ids(ids: np.ndarray) -> torch.Tensor:
        logits: torch.Tensor = model(**encoder_inputs, **{ids_name: torch.as_tensor(ids, device=device)}, cache=cache)
        return logits[0]

    cross_names = {name for name, attend in model.plan.stack.find_operations(Attend).items() if attend.pattern.cross}
    with use_exact_inference(model):
        decode_ids(first_ids)
        indices = torch.arange(cache_length, device=device) % first_ids.size
        for name in cache.entries.keys() - cross_names:
            keys, values = cache.entries[name]
            cache.entries[name] = keys[:, :, indices], values[:, :, indices]
        cache.length = cache_length
        output = decode_ids(np.concatenate(later_ids, axis=1))
    return {"cache_length": np.array(cache_length), "output": output.cpu().numpy()}
