"""Repacking other tools' bit orders."""
