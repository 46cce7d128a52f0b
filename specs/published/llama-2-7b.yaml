# Llama 2 7B: 6,738,415,616 parameters.
blockspec: 1
description: "Llama 2: pre-norm with RMSNorm, rotary positions, SwiGLU and no biases"
vocab_size: 32000
d_model: 4096
n_layers: 32
max_positions: 4096
position: rope
norm: rms
attention: {heads: 32, bias: false}
ffn: {width: 11008, activation: silu, gated: true, bias: false}   # about 8/3 of d_model, for its three matrices
