"""Anything -> Images: pixels, ids, labels if any, and class names."""
