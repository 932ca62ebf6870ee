"""A new gate from an old one and the reviews of its decisions."""
