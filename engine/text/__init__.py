"""Between text and tokens: tokenizers, chat templates, the detokenizer, parsers and structured output."""
