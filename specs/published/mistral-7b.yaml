# Mistral 7B v0.1: 7,241,732,096 parameters.
blockspec: 1
extends: llama-2-7b
description: "Mistral: grouped-query attention in a sliding window"
max_positions: 32768
attention: {kv_heads: 8, window: 4096}
ffn: {width: 14336}
