"""Training: a starting model, its inputs decoded once, and the epochs."""
