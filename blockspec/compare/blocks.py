"""Group a Plan's identical layers into blocks, and format the order in which the blocks occur."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from string import ascii_uppercase

from blockspec.compare.formatting import find_repeating_prefix, format_layers
from blockspec.plan import Plan
from blockspec.plan.structure import Layer, Stack


@dataclass(frozen=True)
class Block:
    letter: str
    stack: str  # "encoder" or "decoder"; "" in a single-stack model
    layers: list[int]
    layer: Layer

    @property
    def title(self) -> str:
        return f"Block {self.letter}: {self.stack} {format_layers(self.layers)}".replace("  ", " ")


def get_stack_name(plan: Plan, stack: Stack) -> str:
    return "" if plan.encoder is None else "encoder" if stack is plan.encoder else "decoder"


def find_distinct_blocks(plan: Plan) -> list[Block]:
    blocks: list[Block] = []
    for stack in plan.stacks:
        indices_by_id: dict[int, list[int]] = defaultdict(list)
        indices_by_layer: dict[Layer, list[int]] = defaultdict(list)
        for index, layer in enumerate(stack.layers):  # hashing every layer of a deep stack would be slow
            indices_by_id[id(layer)].append(index)
        for indices in indices_by_id.values():
            indices_by_layer[stack.layers[indices[0]]] += indices
        for layer, indices in indices_by_layer.items():
            cycle, letter_index = divmod(len(blocks), len(ascii_uppercase))
            blocks.append(
                Block(
                    f"{ascii_uppercase[letter_index]}{cycle or ''}", get_stack_name(plan, stack), sorted(indices), layer
                )
            )
    return blocks


def format_layer_pattern(plan: Plan) -> str:
    """Return the run-length encoded block sequence, such as `A×3 B×58` or `(A B)×13`."""

    def format_runs(letters: list[str]) -> str:
        run_lengths = [(letter, len(list(run))) for letter, run in groupby(letters)]
        return " ".join(letter if count == 1 else f"{letter}×{count}" for letter, count in run_lengths)

    blocks, texts = find_distinct_blocks(plan), []
    for stack in plan.stacks:
        name, parameter_set_count = get_stack_name(plan, stack), len(set(stack.owners))
        indexed_letters = sorted(
            (index, block.letter) for block in blocks if block.stack == name for index in block.layers
        )
        letters = [letter for _, letter in indexed_letters]
        unit = list(find_repeating_prefix(letters))
        repeat_count, remainder = divmod(len(letters), len(unit))
        text = (
            f"({format_runs(unit)})×{repeat_count} {format_runs(unit[:remainder])}"
            if len(unit) > 1 and repeat_count > 1
            else format_runs(letters)
        )
        sharing_note = (
            f", sharing {parameter_set_count} set{'s' * (parameter_set_count > 1)} of parameters"
            if parameter_set_count < len(letters)
            else ""
        )
        texts.append(f"{name} {text}".strip() + sharing_note)
    return "; ".join(texts)
