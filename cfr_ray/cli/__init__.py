"""The `cfr` command."""
