# DeepNet (Wang et al. 2022) at 1,000 layers: 500 in each stack, 2,500 sublayers in all.
blockspec: 1
extends: transformer-base
description: "DeepNet: a post-norm encoder-decoder that DeepNorm makes trainable at 1,000 layers"
vocab_size: 64000
n_layers: 500
block: {norm_placement: deepnorm}   # each stack's alpha and initial gains follow from both depths
attention: {bias: true}
