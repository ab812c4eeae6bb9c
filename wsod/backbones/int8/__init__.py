"""int8 inference for a frozen ViT, on x86 processors without bfloat16."""
