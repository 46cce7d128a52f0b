# BERT base, uncased, with its pooler: 109,482,240 parameters.
blockspec: 1
description: "BERT: a bidirectional post-norm encoder"
vocab_size: 30522
d_model: 768
n_layers: 12
max_positions: 512
causal: false
dropout: 0.1
embedding: {norm: true, token_types: 2}
position: learned
norm: {eps: 1e-12}
block: {norm_placement: post}
attention: {heads: 12}
head: {type: pooled, pool: first, dense: true}   # tanh of a dense layer, at [CLS]
