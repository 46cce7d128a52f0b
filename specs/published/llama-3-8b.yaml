# Llama 3 8B: 8,030,261,248 parameters.
blockspec: 1
extends: llama-2-7b
description: "Llama 3: Llama 2 with grouped-query attention and a larger vocabulary"
vocab_size: 128256
max_positions: 8192
position: {theta: 500000}
attention: {kv_heads: 8}
ffn: {width: 14336}
