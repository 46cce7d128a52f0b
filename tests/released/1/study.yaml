base:
  name: tiny
  vocab_size: 24
  d_model: 8
  n_layers: 1
  max_positions: 16
  attention: {heads: 2}
  dropout: 0.1
variants:
  pre: {}
  post: {block.norm_placement: post}
seeds: 2
budget: {steps: 4}
training: {data: tokens.npy, batch: 4, length: 8, eval_tokens: 64}
