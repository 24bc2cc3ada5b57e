"""Stand-ins for FlashAttention and FlashInfer, which test SGLang's GPU backends on a CPU."""
