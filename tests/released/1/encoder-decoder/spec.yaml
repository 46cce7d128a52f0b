blockspec: 1
name: encoder-decoder
vocab_size: 24
d_model: 16
n_layers: 1
max_positions: 32
position: rope
attention: {heads: 2}
ffn: {width: 16}
encoder: {n_layers: 1}
