# OLMo 2 7B: 7,298,617,344 parameters.
blockspec: 1
extends: llama-2-7b
description: "OLMo 2: norms on each sublayer's output, and on queries and keys"
vocab_size: 100352
position: {theta: 500000}
norm: {eps: 1e-6}
block: {norm_placement: output}
attention:
  qk_norm: {scope: projection}   # over all heads together
