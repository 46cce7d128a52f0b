blockspec: 1
extends: pre-norm
description: "N(x + f(x)), as in the 2017 Transformer and BERT"
block:
  norm_placement: post   # every step ends in a norm, so by default no final norm follows
