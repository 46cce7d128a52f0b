# PaLM 8B (Chowdhery et al. 2022): 8.63 billion parameters.
blockspec: 1
description: "PaLM: a parallel block with multi-query attention, SwiGLU and no biases"
vocab_size: 256000
d_model: 4096
n_layers: 32
position: rope
norm: {bias: false}
block:
  order:
    - parallel: [attention, ffn]
      input_norm: shared
attention: {heads: 16, kv_heads: 1, head_dim: 256, bias: false}   # all heads share one key and one value
ffn: {width: 4x, activation: silu, gated: true, bias: false}
head: {type: lm, tied: true, logit_scale: inv_sqrt_d_model}
