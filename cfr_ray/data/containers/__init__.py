"""The kinds of file that hold rows. Each reader yields the rows' fields, as they are."""
