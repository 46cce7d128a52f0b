blockspec: 1
name: experts
vocab_size: 24
d_model: 32
n_layers: 1
max_positions: 32
position: rope
attention: {heads: 2}
ffn:
  width: 8
  experts: {count: 3, active: 2}
