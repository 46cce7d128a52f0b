"""The families by `model_type`. Saving in Hugging Face format tries them in this order, simplest first."""

from blockspec.hub.families import bert, encoder_decoder, experts, gpt, llama
from blockspec.hub.families.token_heads import add_token_heads

FAMILIES = {
    family.model_type: add_token_heads(family)
    for module in (llama, gpt, experts, bert, encoder_decoder)
    for family in module.FAMILIES
}
