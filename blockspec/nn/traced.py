"""The generic module that holds a trace's parameters, under the trace's names."""

import torch
from torch import Tensor, nn

from blockspec.errors import BlockspecError
from blockspec.nn.context import Context
from blockspec.nn.leaf_modules import Linear, Norm, create_parameter, create_table
from blockspec.nn.torch_ops import TorchOps
from blockspec.ops import Trace, operations
from blockspec.ops.trace import Operation, join_names


class TracedModule(nn.Module):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        attach_parameters(self, trace)

    def forward(self, x: Tensor, context: Context | None = None, name: str = "") -> Tensor:
        return TorchOps(self, context, name).replay(self.trace, x)


def attach_parameters(module: nn.Module, trace: Trace) -> None:
    """Register an uninitialised submodule or parameter on `module` for each name in `trace`."""
    # Subtraces come first, because the norms around a sublayer are stored in its module.
    for call in sorted(trace.calls, key=lambda call: not isinstance(call.operation, operations.RunSublayer)):
        try:
            _attach_operation(module, call.operation)
        except KeyError as error:
            raise BlockspecError(f"torch cannot use the name {call.operation.name!r}: {error}") from None


def _attach_operation(module: nn.Module, operation: Operation) -> None:
    if (submodule := _create_submodule(operation)) is not None:
        owner, name = _find_owner(module, operation.name)
        owner.add_module(name, submodule)
        return
    for suffix, parameter in operation.get_parameters().items():
        owner, name = _find_owner(module, join_names(operation.name, suffix))
        if parameter.trainable:
            owner.register_parameter(name, create_parameter(parameter))
        else:
            owner.register_buffer(name, torch.empty(parameter.shape))
    if isinstance(operation, operations.RunExperts):
        module.add_module("experts", nn.ModuleList(TracedModule(operation.expert) for _ in range(operation.count)))
    elif isinstance(operation, operations.Attend):
        owner, _ = _find_owner(module, join_names(operation.name, "sinks"))
        for norm in operation.get_operations():
            _attach_operation(owner, norm)
        if operation.memory is not None:
            attach_parameters(owner, operation.memory)


def _create_submodule(operation: Operation) -> nn.Module | None:
    match operation:
        case operations.Linear():
            return Linear(operation.inputs, operation.outputs, bias=operation.bias is not None)
        case operations.Normalize() if operation.name:
            return Norm(operation)
        case operations.Lookup() if operation.weight is not None:
            return create_table(operation.weight)
        case operations.Subtrace():
            return TracedModule(operation.trace)
    return None


def _find_owner(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Return the parent module of the dotted `name`, creating missing ancestors, and the last component of `name`."""
    *path, attribute_name = name.split(".")
    for part in path:
        if part not in module._modules:
            module.add_module(part, nn.Module())
        module = module.get_submodule(part)
    return module, attribute_name
