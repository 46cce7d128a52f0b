blockspec: 1
extends: pre-norm
description: "x + N(f(N(x))), as in Gemma 2"
block:
  norm_placement: sandwich   # the output norm bounds what each sublayer writes to the stream
