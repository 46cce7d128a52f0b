# Vaswani et al. 2017, the base model, with the English-German vocabulary of about 37,000 tokens.
blockspec: 1
description: "The 2017 Transformer: a post-norm encoder-decoder with sinusoids"
vocab_size: 37000
d_model: 512
n_layers: 6
max_positions: 1024                # the paper sets no limit
dropout: 0.1
embedding: {scale: sqrt_d_model}
position: sinusoidal
block: {norm_placement: post}
attention: {heads: 8, bias: false} # its equations give biases to the FFN alone
ffn: {activation: relu}
head: {type: lm, tied: true}       # one table serves the encoder, the decoder and the head
encoder: {}                        # as the decoder, but bidirectional and without cross-attention
