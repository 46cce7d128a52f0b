blockspec: 1
name: encoder
vocab_size: 24
d_model: 32
n_layers: 1
max_positions: 32
causal: false
position: rope
attention: {heads: 2}
ffn: {width: 32}
head:
  type: classifier
  labels: ['no', 'yes']
