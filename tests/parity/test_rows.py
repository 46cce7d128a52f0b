import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from blockspec.parity.cases import choose_rows
from blockspec.runtime.text import TextProcessor
from tests.support import create_random_source

CLS_ID, SEP_ID = 1, 2


@pytest.mark.parametrize("template", ["[CLS] $A [SEP]", "[CLS] $A"])
def test_row_truncation_keeps_special_tokens(template):
    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, "[CLS]": CLS_ID, "[SEP]": SEP_ID, "the": 3}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(template, None, [("[CLS]", CLS_ID), ("[SEP]", SEP_ID)])
    text = TextProcessor({"tokenizer.json": tokenizer.to_str().encode()})
    single_token_row, *rows = choose_rows(
        create_random_source("pre-norm", {"causal": False, "head": "pooled"}).plan.interface, text, lossy=True
    )
    assert single_token_row.ids.tolist() == [CLS_ID]
    assert {(row.ids[0], row.ids[-1] == SEP_ID) for row in rows} == {(CLS_ID, "[SEP]" in template)}
