"""Loading a backbone and taking it apart, with one file for each family."""
