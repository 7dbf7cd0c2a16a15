"""The baselines of the CF-Router paper's tables, which all tune LoRAs."""
