blockspec: 1
extends: pre-norm
description: "Attention early and FFNs late (Press et al.)"
# With k = 1: one attention, three ordinary blocks, one FFN. The baseline's sublayers, reordered.
overrides:
  - layers: [0]
    block: {order: [attention, attention, ffn]}
  - layers: [-1]
    block: {order: [ffn]}
