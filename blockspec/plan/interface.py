"""The model metadata needed to run and verify an export. It is stored in the export's manifest."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StackInterface:
    prefix: str  # "" or "encoder."
    vocab_size: int | None
    d_model: int
    max_positions: int
    token_types: int
    skip_token: int | None  # a token id that does not advance the position
    owns_tokens: bool
    reads_positions: bool
    attention_limits: tuple[int, ...]  # the lengths past which attention behaves differently
    rope_switches: tuple[int, ...]  # the attention_limits at which LongRoPE changes every position's angle
    cache_values_per_token: int  # of self-attention's keys and values, over all layers
    has_fixed_state: bool


@dataclass(frozen=True)
class HeadInterface:
    kind: str
    pool: str | None
    skip_prompt: bool
    has_logits: bool
    outputs: int
    output_name: str
    scores: str
    labels: tuple[str, ...]


@dataclass(frozen=True)
class ModelInterface:
    name: str
    size: int
    generates: bool
    encoder: StackInterface | None
    stack: StackInterface  # the decoder, where there is an encoder
    head: HeadInterface
    sparsity: int | None  # the minimum of experts // active over all mixtures; None if there are none
    steps_digest: str  # of the steps' names, which must match for two models' steps to be compared

    @property
    def stacks(self) -> list[StackInterface]:
        return [self.encoder, self.stack] if self.encoder else [self.stack]
