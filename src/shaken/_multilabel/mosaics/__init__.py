"""Pictures of several classes, made from pictures of one. No torch."""
