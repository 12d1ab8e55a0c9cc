"""A tokenizer for the tiny models, in which each token is a word."""

import pytest

from .language_models import VOCABULARY, transformers

tokenizers = pytest.importorskip("tokenizers")


def words(tokens):
    return " ".join(f"w{token:02}" for token in tokens.tolist())


def word_tokenizer(template="$A"):
    vocabulary = {f"w{token:02}": token for token in range(VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w00"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.post_processor = tokenizers.processors.TemplateProcessing(template, None, [("w01", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="w01")
