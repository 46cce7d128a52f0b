blockspec: 1
extends: pre-norm
description: "x + N(f(x)), as in OLMo 2"
block:
  norm_placement: output   # sublayers read the raw stream, and their writes are normalised
