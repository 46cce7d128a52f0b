"""Published checkpoints from text to text, against transformers' `generate`."""

import pytest
import torch
import transformers

import blockspec

pytestmark = pytest.mark.downloads

ARTICLE = (
    "The town council voted on Tuesday to rebuild the old stone bridge, which was closed after the floods in March. "
    "Engineers said that the work would take two years and cost four million pounds. Shop owners on the east bank "
    "say that their trade has halved since the closure, and have asked for a temporary footbridge. The mayor said "
    "that a ferry would run from next month, and that residents would travel free."
)
PROMPTS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ["Repeat three times: 猫が好き 🙂", "What is the capital of France?"],
    "distilbert/distilgpt2": ["One, two, one, two, one,", "The café in 東京 was"],
    "google/flan-t5-small": ["Translate to German: How old are you?", f"Summarize: {ARTICLE}"],
    "google-t5/t5-small": ["translate English to French: It isn't far, is it?", f"summarize: {ARTICLE}"],
    "facebook/bart-large-cnn": [ARTICLE],
}
OVERRIDES = {"max_new_tokens": 24, "min_new_tokens": 12, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2}


def generate_expected(model, tokenizer, prompt, **options):
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(**inputs, do_sample=False, num_beams=1, **options)[0]
    start = 1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1]
    return tokenizer.decode(output[start:], skip_special_tokens=True)


@pytest.mark.parametrize("repository", PROMPTS)
def test_generated_text_matches_transformers(repository, tmp_path):
    is_encoder_decoder = transformers.AutoConfig.from_pretrained(repository).is_encoder_decoder
    model_class = transformers.AutoModelForSeq2SeqLM if is_encoder_decoder else transformers.AutoModelForCausalLM
    model = model_class.from_pretrained(repository, dtype=torch.float32)
    tokenizer, prompts = transformers.AutoTokenizer.from_pretrained(repository), PROMPTS[repository]
    blockspec.export(repository, tmp_path, verify=False)
    session, chat = blockspec.Session(tmp_path, "cpu"), bool(tokenizer.chat_template)
    for options in ({} if model.generation_config.max_length else {"max_new_tokens": 24}, OVERRIDES):
        expected = [generate_expected(model, tokenizer, prompt, **options) for prompt in prompts]
        assert all(expected)
        assert session.generate(prompts, chat=chat, **options) == expected
        assert "".join(session.stream(prompts[0], chat=chat, draft=False, **options)) == expected[0]
