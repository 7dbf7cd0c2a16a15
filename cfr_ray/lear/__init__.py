"""LEAR: two ViT branches and a light expert per domain, for image classification."""
