# The baseline that the other small specs extend, so that they differ from it in wiring alone.
blockspec: 1
description: "x + f(N(x)), as in GPT-2 and Llama"
vocab_size: 256          # bytes
d_model: 128
n_layers: 4
max_positions: 512
position: rope
block:                   # in the default order, [attention, ffn]
  norm_placement: pre    # the skip path is never normalised, so a final norm follows by default
attention: {heads: 4}
ffn: {width: 4x}
