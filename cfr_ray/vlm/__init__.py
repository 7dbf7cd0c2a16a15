"""CF-Router: a frozen chat model, one LoRA expert per domain, and batched decoding."""
