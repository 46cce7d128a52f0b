blockspec: 1
name: tiny
vocab_size: 24
d_model: 8
n_layers: 1
max_positions: 16
dropout: 0.1
attention: {heads: 2}
