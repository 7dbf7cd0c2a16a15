"""From samples to token ids and pixels, and from text back to tool calls. Loads no weights."""
