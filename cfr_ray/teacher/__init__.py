"""The teacher: a large model behind an OpenAI-compatible endpoint, from which an agent learns."""
