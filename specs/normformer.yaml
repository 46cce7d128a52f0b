blockspec: 1
extends: pre-norm
description: "Pre-norm with head gains, a norm after attention and one inside the FFN"
block:
  order:
    - attention: {head_gain: true}
      norm_placement: sandwich   # the extra norm on attention's output
    - ffn: {hidden_norm: true}   # the extra norm after the activation
