"""Quantizing whole models, live or in files: a survey of the weights and rules give a plan."""
