"""Settings, presets, and the tables of routers and methods."""
