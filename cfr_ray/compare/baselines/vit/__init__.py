"""LEAR and the baselines of its tables, which all classify images with one ViT."""
