# The smallest GPT-2: 124,439,808 parameters. For its trained weights, name openai-community/gpt2.
blockspec: 1
description: "GPT-2: a pre-norm decoder with learned positions"
vocab_size: 50257
d_model: 768
n_layers: 12
max_positions: 1024
dropout: 0.1
position: learned
attention: {heads: 12}
ffn: {activation: gelu_tanh}
head: {type: lm, tied: true}
init: depth_scaled   # projections into the residual stream start smaller
