"""Choosing scales, in the vector language."""
