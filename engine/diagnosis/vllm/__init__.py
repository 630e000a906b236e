"""An estimate of the settings that vLLM itself would need."""
