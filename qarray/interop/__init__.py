"""Bridges to other tools, one module each. Import the one you need."""
