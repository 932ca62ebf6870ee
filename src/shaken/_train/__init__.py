"""Training: recipes, the loop and its result."""
