# GPT-J: 6,050,882,784 parameters.
blockspec: 1
description: "GPT-J: attention and FFN in parallel, behind one norm"
vocab_size: 50400
d_model: 4096
n_layers: 28
position: {type: rope, fraction: 0.25, layout: interleaved}   # 64 of each head's 256 channels
block:
  order:
    - parallel: [attention, ffn]
      input_norm: shared
attention: {heads: 16, bias: false}
ffn: {activation: gelu_tanh}
head: {type: lm, bias: true}
