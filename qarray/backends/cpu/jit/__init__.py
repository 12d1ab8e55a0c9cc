"""The vector language, its compiler and the threads that run it."""
