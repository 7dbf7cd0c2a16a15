"""From a row's keys to a sample, with an account of which keys were used."""
