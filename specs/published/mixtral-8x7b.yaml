# Mixtral 8x7B: 46,702,792,704 parameters, of which a token uses 12,879,925,248.
blockspec: 1
extends: mistral-7b
description: "Mixtral: each token runs two of eight FFNs"
position: {theta: 1000000}
attention: {window: null}
ffn:
  experts: {count: 8, active: 2}
