"""NumPy's rules, on `Parts` and dense arrays, reduced to views and calls of a back end."""
