"""Selects each attention sublayer's operator for a target, and reports the settings that rule out a faster one."""

from dataclasses import dataclass

from blockspec.ops.operations import Attend
from blockspec.plan.structure import Plan, Stack
from blockspec.plan.target import Target

GROUP_QUERY_OPERATOR, STANDARD_OPERATOR, UNFUSED_OPERATOR = "GroupQueryAttention", "Attention", "plain"


@dataclass(frozen=True)
class Kernel:
    operator: str
    reason: str = ""  # why the target's preferred operator cannot be used


def select_attention_kernel(attention: Attend, target: Target, cached: bool) -> Kernel:
    if target.name == "portable":
        return Kernel(UNFUSED_OPERATOR)
    if attention.scale <= 0:  # the fused operators read 0 as their default, or take its square root
        return Kernel(UNFUSED_OPERATOR, "attention.score_scale is not positive")
    pattern, is_cuda = attention.pattern, target.name == "cuda"
    if pattern.cross or not (cached or is_cuda):  # without a cache, the standard operator is the CPU's fastest
        return Kernel(UNFUSED_OPERATOR, "attention.sinks") if attention.sinks else Kernel(STANDARD_OPERATOR)
    bias_settings = {  # GroupQueryAttention needs a bias input for these, which disables its fused CUDA kernels
        "position (a bias on the scores)": pattern.bias is not None,
        "attention.chunk": pattern.chunk is not None,
        "attention.radius": pattern.radius is not None,
        "the pair_mask input": "pair_mask" in target.inputs,
    }
    unsupported_settings = {
        "attention.head_dim is not a multiple of 8": attention.head_dim % 8 != 0,
        "attention.latent.value_dim differs from head_dim": attention.value_dim != attention.head_dim,
        "fp32 on CUDA": is_cuda and target.dtype == "fp32",
        **(bias_settings if is_cuda else {}),
    }
    if reasons := [setting for setting, applies in unsupported_settings.items() if applies]:
        return Kernel(UNFUSED_OPERATOR if attention.sinks else STANDARD_OPERATOR, "; ".join(reasons))
    return Kernel(GROUP_QUERY_OPERATOR)


def is_cached(plan: Plan, stack: Stack) -> bool:
    return plan.generates and stack is plan.stack


def select_kernels(plan: Plan, target: Target, fp32_module_names: frozenset[str] = frozenset()) -> dict[str, Kernel]:
    """Return each attention sublayer's kernel, by name. Those in `fp32_module_names` stay in fp32."""
    fp32_target = Target(target.name, "fp32", target.inputs)
    return {
        name: select_attention_kernel(
            attend, fp32_target if branch_name in fp32_module_names else target, is_cached(plan, stack)
        )
        for stack in plan.stacks
        for branch_name, trace in stack.iterate_branches()
        for name, attend in trace.find_operations(Attend, branch_name).items()
    }
