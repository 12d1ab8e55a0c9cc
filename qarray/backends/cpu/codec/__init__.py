"""Values to and from words, in the vector language."""
