# Qwen3 0.6B: 596,049,920 parameters.
blockspec: 1
description: "Qwen3: a Llama block with a norm on each head's queries and keys"
vocab_size: 151936
d_model: 1024
n_layers: 28
max_positions: 40960
position: {type: rope, theta: 1000000}
norm: {type: rms, eps: 1e-6}
attention: {heads: 16, kv_heads: 8, head_dim: 128, bias: false, qk_norm: true}   # together twice as wide as d_model
ffn: {width: 3072, activation: silu, gated: true, bias: false}
head: {type: lm, tied: true}
