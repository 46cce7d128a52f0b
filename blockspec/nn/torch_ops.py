"""TorchOps: replays a trace on tensors of [batch, new, width], with the parameters of one module."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockspec.nn.attention import compute_attention, prepare_keys_and_values, prepare_queries
from blockspec.nn.context import Context
from blockspec.nn.convolution import convolve_causally
from blockspec.nn.experts import run_experts
from blockspec.nn.leaf_modules import ACTIVATIONS, apply_norm, promote_to_fp32
from blockspec.ops import Trace, operations
from blockspec.ops.trace import Call, Operation, join_names

OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "truediv": operator.truediv}


class TorchOps:
    """`name` identifies this call of `module` by depth, and prefixes its taps and cache keys.

    `context` may be None for a trace that needs no stack state: a norm's or the head's.
    """

    def __init__(self, module: nn.Module, context: Any, name: str = "", tied_weight: Tensor | None = None) -> None:
        self.module, self.name, self.tied_weight = module, name, tied_weight
        self.context: Context = context

    def replay(self, trace: Trace, x: Tensor) -> Tensor:
        return trace.replay(self.run_call, x)[0]

    def run_call(self, call: Call, inputs: list[Tensor]) -> list[Tensor]:
        result = getattr(self, call.operation.kind)(call.operation, *inputs)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        if self.context is not None and self.context.observe_range is not None:
            self.context.observe_range(outputs[0])
        return outputs

    def get_member(self, operation: Operation) -> Any:
        """Return the submodule or parameter that `operation` names. Not cached, since users can replace submodules."""
        member = self.module
        for part in operation.name.split(".") if operation.name else ():
            member = getattr(member, part)
        return member

    get_parameter = get_member

    def apply_arithmetic(self, operation: operations.Arithmetic, x: Tensor, other: Tensor | None = None) -> Any:
        operand = operation.scalar if other is None else other
        return OPERATORS[operation.operator](*((operand, x) if operation.is_scalar_first else (x, operand)))

    def activate(self, operation: operations.Activate, x: Tensor) -> Tensor:
        return ACTIVATIONS[operation.function](x) if operation.slope == 1 else x * torch.sigmoid(operation.slope * x)

    def clip(self, operation: operations.Clip, x: Tensor) -> Tensor:
        return x.clamp(operation.low, operation.high)

    def average(self, operation: operations.Mean, x: Tensor) -> Tensor:
        return x.mean(dim=-1, keepdim=True)

    def split(self, operation: operations.Split, x: Tensor) -> Any:
        return x.split(list(operation.widths), dim=-1)

    def concat(self, operation: operations.Concat, *tensors: Tensor) -> Tensor:
        return torch.cat([x.unflatten(-1, (operation.groups, -1)) for x in tensors], dim=-1).flatten(-2)

    def repeat(self, operation: operations.Repeat, x: Tensor) -> Tensor:
        return x.repeat_interleave(operation.count, dim=-1) if operation.interleave else x.tile(operation.count)

    def linear(self, operation: operations.Linear, x: Tensor) -> Any:
        return self.get_member(operation)(x)

    def normalize(self, operation: operations.Normalize, x: Tensor) -> Any:
        if operation.name:
            return self.get_member(operation)(x)
        weight = None if operation.weight is None else self.module.weight
        bias = None if operation.bias is None else self.module.bias
        return apply_norm(operation, x, weight, bias, self.module.training)  # type: ignore[arg-type]

    def normalize_length(self, operation: operations.UnitNormalize, x: Tensor) -> Tensor:
        return F.normalize(x, dim=-1)

    def run_custom_norm(self, operation: operations.CustomNorm, x: Tensor) -> Any:
        module, promoted = self.get_member(operation), promote_to_fp32(x)
        if promoted is x or not operation.trace.find_operations(operations.Linear):
            return module(promoted).to(x.dtype)
        parameters = {
            name: promote_to_fp32(value) for name, value in module.named_parameters()
        }  # F.linear does not promote
        return torch.func.functional_call(module, parameters, promoted).to(x.dtype)

    def call(self, operation: operations.Subtrace, x: Tensor) -> Any:
        return self.get_member(operation)(x, self.context, join_names(self.name, operation.name))

    run_sublayer = call

    def attend(self, operation: operations.Attend, q: Tensor, *keys_and_values: Tensor) -> Tensor:
        context, name = self.context, join_names(self.name, operation.name)
        cache, inner_ops = context.cache, TorchOps(self.get_member(operation), context)

        def apply_head_norm(norm: operations.NormOperation, x: Tensor) -> Any:
            return getattr(inner_ops, norm.kind)(norm, x)

        q = prepare_queries(operation, q, context, apply_head_norm)
        if operation.memory is not None and cache is not None and name in cache.entries:
            k, v = cache.entries[name]
        else:
            if operation.memory is not None and context.memory is not None:
                keys_and_values = tuple(operation.memory.replay(inner_ops.run_call, context.memory))
            k, v = keys_and_values
            k, v = prepare_keys_and_values(operation, k, v, context, apply_head_norm)
            if cache is not None:
                k, v = cache.extend(name, k, v)
        sinks: Any = None if operation.sinks is None else inner_ops.module.sinks
        return compute_attention(operation, q, k, v, sinks, context).transpose(1, 2).flatten(2)

    def convolve(self, operation: operations.CausalConv, x: Tensor) -> Tensor:
        owner, cache, name = self.get_member(operation), self.context.cache, join_names(self.name, operation.name)
        states = {} if cache is None else cache.fixed_states
        bias = None if operation.bias is None else owner.bias
        y, states[name] = convolve_causally(x, owner.weight, bias, self.context.token_mask, states.get(name))
        return y

    def run_experts(self, operation: operations.RunExperts, x: Tensor, logits: Tensor) -> Tensor:
        owner = self.get_member(operation)
        selection_bias = None if operation.selection_bias is None else owner.selection_bias
        return run_experts(operation, x, logits, owner.experts, selection_bias, self.context)

    def look_up(self, operation: operations.Lookup, ids: Tensor | None = None) -> Any:
        if operation.name == "tokens":
            return self.context.token_table(ids)  # type: ignore[misc]
        table = self.get_member(operation)
        if operation.name == "positions":
            return table(self.context.positions + operation.offset)
        return table.weight[0] if self.context.token_type_ids is None else table(self.context.token_type_ids)

    def encode_positions(self, operation: operations.Sinusoid) -> Tensor:
        positions = self.context.positions
        angles = positions[..., None] * torch.tensor(
            operation.frequencies, dtype=torch.float32, device=positions.device
        )
        sinusoids = torch.stack([angles.sin(), angles.cos()], dim=-1 if operation.interleaved else -2)
        return sinusoids.flatten(-2).to(self.context.dtype)

    def compute_logits(self, operation: operations.Logits, x: Tensor) -> Tensor:
        weight: Any = self.tied_weight if operation.weight is None else self.module.weight
        return F.linear(x, weight, self.module.bias)  # type: ignore[arg-type]

    def drop_out(self, operation: operations.Dropout, x: Tensor) -> Tensor:
        return F.dropout(x, self.context.dropout) if self.context.dropout else x

    def cast_to_stream(self, operation: operations.CastToStream, x: Tensor) -> Tensor:
        return x

    def tap(self, operation: operations.Tap, x: Tensor) -> Tensor:
        return self.context.report_tap(join_names(self.name, operation.name), x)
