"""Back ends for vLLM. The package `attentile_vllm` registers their names. See docs/serving.md."""
