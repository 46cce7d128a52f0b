# T5 small: 60,506,624 parameters. For its trained weights, name google-t5/t5-small.
blockspec: 1
description: "T5: a pre-norm encoder-decoder with relative position buckets"
vocab_size: 32128
d_model: 512
n_layers: 6
max_positions: 32768   # buckets set no limit
dropout: 0.1
position: relative     # one table of biases for each stack
norm: {type: rms, eps: 1e-6}
attention: {heads: 8, bias: false, score_scale: 1}
ffn: {activation: relu, bias: false}
head: {type: lm, tied: true, logit_scale: inv_sqrt_d_model}
encoder: {}
