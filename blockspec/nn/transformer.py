"""The whole model: an optional encoder, the stack, and the head."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockspec.errors import BlockspecError
from blockspec.nn.context import Cache, Tap
from blockspec.nn.head import Head, count_pooled_tokens
from blockspec.nn.stack import Stack
from blockspec.plan import Plan
from blockspec.plan.inputs import check_shapes, check_values
from blockspec.plan.interface import StackInterface
from blockspec.spec import Spec


class Features(NamedTuple):
    hidden: Tensor  # [batch, new, d_model], after the final norm
    real: Tensor | None  # [batch, new]: the tokens that the head may pool, or None if it may pool all
    balance_loss: Tensor  # the weighted mean over mixture-of-experts layers; 0 if there are none


class Transformer(Stack):
    """The module that `blockspec.build` returns. Outputs at padded positions are undefined."""

    def __init__(self, spec: Spec, plan: Plan, assets: Mapping[str, bytes] | None = None) -> None:
        super().__init__(plan.stack, plan.dropout)
        self.spec, self.plan = spec, plan
        self.assets = dict(assets or {})  # tokenizer files, saved and exported with the model
        self.encoder = Stack(plan.encoder, plan.dropout) if plan.encoder else None
        self.head = Head(plan)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, *, prompt_length: int = 0, **inputs: Any
    ) -> Tensor:
        """Return the head's output. `prompt_length` requires `head.skip_prompt`; `inputs` are passed to `features`."""
        head, cache = self.plan.head, inputs.get("cache")
        if cache is not None and (head.pool not in (None, "last") or prompt_length):
            raise BlockspecError(f"`pool: {head.pool}` needs every token at once, so it cannot use a cache")
        if cache is not None and cache.length and head.pools_by_token_id:
            may_pool_cached = head.pool_token is not None or input_ids.eq(head.pool_skip_token or 0).all(1).any()
            if may_pool_cached:
                raise BlockspecError("the token that head.pool_token or pool_skip_token selects may be in the cache")
        if prompt_length < 0 or (prompt_length and not head.skip_prompt):
            raise BlockspecError(f"prompt_length must be 0, or positive with head.skip_prompt; got {prompt_length}")
        hidden, token_mask, _ = self.features(input_ids, attention_mask, **inputs)
        return self.output(hidden, token_mask, prompt_length)

    def output(self, hidden: Tensor, real: Tensor | None = None, prompt_length: int = 0) -> Tensor:
        token_table = self.get_token_table()
        output: Tensor = self.head(hidden, real, None if token_table is None else token_table.weight, prompt_length)
        return output

    def features(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        pair_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        tap: Tap | None = None,
    ) -> Features:
        """Run the model up to, but excluding, the head.

        `input_ids` is [batch, new], or hidden states for a stack without a vocabulary. `attention_mask` marks
        non-padding tokens, and with a `cache` covers past tokens too. `pair_mask` is boolean, [batch, new, past + new].
        With an encoder, the first five inputs go to the encoder. `tap(name, tensor)` is called with each step's output.
        """
        if (self.encoder is None) != (decoder_input_ids is None):
            raise BlockspecError("decoder_input_ids are required for an encoder-decoder, and for nothing else")
        if cache is not None and not self.stack_plan.causal:
            raise BlockspecError("only a causal model can use a cache")
        past_length, token_table = 0 if cache is None else cache.length, self.get_token_table()
        optional_inputs = (token_type_ids, position_ids, pair_mask)
        if self.encoder is None or decoder_input_ids is None:
            mask = _validate_inputs(self.interface, past_length, input_ids, attention_mask, *optional_inputs)
            hidden, context = self.run_layers(input_ids, token_table, mask, *optional_inputs, cache=cache, tap=tap)
            balance_losses = context.balance_losses
        else:
            memory_mask = _validate_inputs(self.encoder.interface, 0, input_ids, attention_mask, *optional_inputs)
            memory, balance_losses = None if cache is None else cache.memory, []
            if memory is None:
                encoder_table = self.encoder.get_token_table()
                memory, context = self.encoder.run_layers(
                    input_ids,
                    token_table if encoder_table is None else encoder_table,
                    memory_mask,
                    *optional_inputs,
                    tap=tap,
                )
                balance_losses = context.balance_losses
            if cache is not None:
                cache.memory = memory
            mask = _validate_inputs(self.interface, past_length, decoder_input_ids, decoder_attention_mask)
            hidden, context = self.run_layers(
                decoder_input_ids, token_table, mask, memory=(memory, memory_mask), cache=cache, tap=tap
            )
            balance_losses = balance_losses + context.balance_losses
        token_mask = context.token_mask
        if self.plan.head.pools_by_token_id:
            token_mask = torch.ones_like(hidden[..., 0], dtype=torch.bool) if token_mask is None else token_mask
            source_mask = token_mask if self.encoder is None else memory_mask
            source_mask = torch.ones_like(input_ids, dtype=torch.bool) if source_mask is None else source_mask
            token_mask = token_mask & (
                token_mask.cumsum(dim=1) <= count_pooled_tokens(self.plan.head, input_ids, source_mask)
            )
        return Features(
            hidden, token_mask, torch.stack(balance_losses).mean() if balance_losses else hidden.new_zeros(())
        )

    def steps(self, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Any) -> dict[str, Tensor]:
        """Return each step's intermediate tensors by name, in execution order.

        `layers.0.ffn.output` is the branch's output, `.sum` the residual stream before any post-norm, and `.stream` the
        step's result.
        """
        intermediates: dict[str, Tensor] = {}
        self.features(input_ids, attention_mask, tap=intermediates.__setitem__, **inputs)
        return intermediates


def _validate_inputs(
    stack: StackInterface, past_length: int, inputs: Tensor, mask: Tensor | None, *optional_inputs: Tensor | None
) -> Tensor | None:
    """Validate the inputs against `stack`, and return `mask` as booleans."""
    for value in (inputs, mask, *optional_inputs):
        if not (value is None or isinstance(value, Tensor)):
            raise BlockspecError(f"the module takes tensors, not a {type(value).__name__}; use torch.as_tensor")
    check_shapes(stack, past_length, inputs, mask, *optional_inputs)
    if not torch.compiler.is_compiling() and not inputs.is_meta:
        check_values(stack, past_length, inputs, mask, *optional_inputs)
    return None if mask is None else mask != 0
