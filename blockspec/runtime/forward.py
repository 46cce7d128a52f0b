"""One forward pass without a cache, on a caller's arrays."""

from typing import Any

from blockspec.errors import BlockspecError
from blockspec.runtime.engine import Engine
from blockspec.runtime.feeds import build_feeds
from blockspec.runtime.prompts import require_positive_integer
from blockspec.weights import Array


def run_forward(
    engine: Engine,
    input_ids: Any,
    attention_mask: Any = None,
    *,
    token_type_ids: Any = None,
    position_ids: Any = None,
    pair_mask: Any = None,
    decoder_input_ids: Any = None,
    decoder_attention_mask: Any = None,
    prompt_length: int = 0,
) -> Array:
    """Validate the arguments of `Session.run`, and return the head's output."""
    interface = engine.interface
    if (interface.encoder is None) != (decoder_input_ids is None):
        raise BlockspecError("decoder_input_ids are required for an encoder-decoder, and for nothing else")
    feeds = build_feeds(interface.stacks[0], input_ids, attention_mask, token_type_ids, position_ids, pair_mask)
    if interface.encoder:
        feeds = build_feeds(interface.stack, decoder_input_ids, decoder_attention_mask) | engine.run_encoder(feeds)
    if prompt_length:
        require_positive_integer("prompt_length", prompt_length)
        if not interface.head.skip_prompt:
            raise BlockspecError("prompt_length requires a head with skip_prompt")
        feeds |= engine.build_optional_feeds(prompt_length=int(prompt_length))
    return engine.compute_head_output(feeds)
