"""--speculative-config: vLLM's way to describe speculation, turned into SGLang's flags."""
