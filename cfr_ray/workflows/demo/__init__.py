"""`cfr demo`, and the data that it draws."""
