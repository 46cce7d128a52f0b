blockspec: 1
extends: pre-norm
description: "x + Attn(N(x)) + FFN(N(x)), as in PaLM and GPT-J"
block:
  order:
    - parallel: [attention, ffn]
      input_norm: shared   # GPT-NeoX says `separate`
