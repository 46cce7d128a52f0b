blockspec: 1
name: int8
vocab_size: 24
d_model: 32
n_layers: 1
max_positions: 32
position: rope
attention: {heads: 2}
ffn: {width: 32}
