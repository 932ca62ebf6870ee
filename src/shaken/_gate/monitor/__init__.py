"""Reviewed decisions, and whether a gate's promise still holds on them."""
