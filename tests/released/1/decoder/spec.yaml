blockspec: 1
name: pre-norm
description: x + f(N(x)), as in GPT-2 and Llama
vocab_size: 24
d_model: 16
n_layers: 1
max_positions: 32
position: rope
block: {norm_placement: pre}
attention: {heads: 2}
ffn: {width: 16}
init: {std: 0.3}
