# PaLM 540B: 540.35 billion parameters.
blockspec: 1
extends: palm-8b
description: "PaLM at full size"
d_model: 18432
n_layers: 118
attention: {heads: 48}   # still 256 wide, so together narrower than d_model
