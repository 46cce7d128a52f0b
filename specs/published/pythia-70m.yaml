# Pythia 70M: 70,426,624 parameters. For its trained weights, name EleutherAI/pythia-70m.
blockspec: 1
description: "Pythia: attention and FFN in parallel, each with its own norm"
vocab_size: 50304
d_model: 512
n_layers: 6
position: {type: rope, fraction: 0.25}
block:
  order:
    - parallel: [attention, ffn]
      input_norm: separate
attention: {heads: 8}
