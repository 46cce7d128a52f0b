# blockspec ablate studies/wirings.yaml --html wirings.html
blockspec: 1
description: Where the norms go, and whether attention and the FFN take turns. Four small models learn English, byte by byte.
base: pre-norm
variants:
  pre: {}   # equal to the base, so it is the baseline
  post: {block.norm_placement: post}
  sandwich: {block.norm_placement: sandwich}
  parallel:
    block:
      order:
        - parallel: [attention, ffn]
          input_norm: shared
seeds: 5
budget: {steps: 300}
training:
  data: english
  batch: 16
  length: 64
  lr: 2e-3
  eval_every: 50
