blockspec: 1
extends: pre-norm
description: "N(alpha x + f(x)), as in DeepNet"
block:
  norm_placement: deepnorm   # alpha, and the gain of the Xavier initialisation, follow from the depth
