"""The Jinja chat templates of a GGUF file."""

from ...config import Config
from .config import is_ollamas_gemma3

NO_TEMPLATE = (
    "has no Jinja chat template in its GGUF file.",
    "Give the original model's with --chat-template. "
    "A base model has none: ask `llm serve` for /v1/completions.",
)
# Gemma 3 has no system role, so a system prompt begins the user's first turn.
_GEMMA_3_TEMPLATE = (
    "{{ bos_token }}"
    "{% set system = messages[0].content ~ '\\n\\n' if messages[0].role == 'system' else '' %}"
    "{% for message in (messages[1:] if system else messages) %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else message.role }}\n"
    "{{ system if loop.first else '' }}{{ message.content | trim }}<end_of_turn>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def chat_templates(keys: Config) -> dict[str, str]:
    suffixes = {"default": "", "tool_use": ".tool_use"}
    found = {name: keys.text(f"tokenizer.chat_template{suffix}", "") for name, suffix in suffixes.items()}
    # Old converters may have stored a name, such as chatml.
    jinja = {name: text for name, text in found.items() if "{{" in text or "{%" in text}
    return {"default": _GEMMA_3_TEMPLATE} | jinja if is_ollamas_gemma3(keys) else jinja
