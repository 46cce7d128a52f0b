# No vocab_size, so hidden states go in and come out, with no embedding, positions, final norm or head.
blockspec: 1
description: One bare, bidirectional pre-norm block
d_model: 128
n_layers: 1
causal: false
attention: {heads: 4}   # `qkv_projection: false` attends over the input itself
