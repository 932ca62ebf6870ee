"""Opens model, data and folder once. Owns identity, resuming, progress and Ray."""
