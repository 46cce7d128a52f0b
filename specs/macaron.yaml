blockspec: 1
extends: pre-norm
description: "Half an FFN step on each side of attention"
block:
  order:   # two FFNs of half the width hold the baseline's matrix parameters
    - ffn: {width: 2x}
      branch_scale: 0.5
    - attention
    - ffn: {width: 2x}
      branch_scale: 0.5
