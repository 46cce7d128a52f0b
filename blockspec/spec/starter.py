"""The file that `blockspec init` writes."""

STARTER = """\
# Next: `blockspec check`, `show`, `train` or `export`, each with this file's name.
# Every step computes  x = norm_after(skip_scale * x + branch_scale * norm_out(f(norm_in(x)))).
blockspec: 1
vocab_size: 256           # leave it out for a bare stack: hidden states in and out
d_model: 128
n_layers: 4
max_positions: 512
causal: true              # false is bidirectional
position: rope            # learned, none, sinusoidal, rope, alibi or relative
norm: {type: rms, eps: 1.0e-5}   # layer or rms

block:
  norm_placement: pre     # pre, post, sandwich, output, deepnorm or none
  order: [attention, ffn] # any order, with repeats; or side by side:
  # order:
  #   - parallel: [attention, ffn]
  #     input_norm: shared

attention:
  heads: 4
  kv_heads: 2             # fewer than heads is grouped-query attention
  bias: false

ffn:
  width: 3x               # a multiple of d_model, or a count
  activation: silu        # gelu, gelu_tanh, relu, relu2 or silu
  gated: true             # with silu, this is SwiGLU
  bias: false

head: {type: lm, tied: true}

# overrides:
#   - layers: {every: 2}  # layers 0 and 2
#     attention: {window: 64}
"""
