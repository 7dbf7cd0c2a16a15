"""The stages of the work: read, encode, reduce, train, answer and commit."""
