# GPT-NeoX-20B: 20,554,567,680 parameters. Pythia took its block from this model.
blockspec: 1
extends: pythia-70m
description: "GPT-NeoX: a parallel block with two norms"
vocab_size: 50432
d_model: 6144
n_layers: 44
attention: {heads: 64}
ffn: {activation: gelu_tanh}
