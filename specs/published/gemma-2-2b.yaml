# Gemma 2 2B: 2,614,341,888 parameters, with the checkpoint's 256,000 rows of embedding.
blockspec: 1
description: "Gemma 2: sandwich norms, softcaps, and a window on every other layer"
vocab_size: 256000
d_model: 2304
n_layers: 26
max_positions: 8192
embedding: {scale: sqrt_d_model}
position: rope
norm: {type: rms, eps: 1e-6, gain: one_plus}
block: {norm_placement: sandwich}
attention: {heads: 8, kv_heads: 4, head_dim: 256, bias: false, softcap: 50}
ffn: {activation: gelu_tanh, gated: true, bias: false}
head: {type: lm, tied: true, softcap: 30}
overrides:
  - layers: {every: 2}   # 0, 2, 4, ...
    attention: {window: 4096}
