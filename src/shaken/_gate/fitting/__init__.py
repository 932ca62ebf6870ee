"""Labelled evidence -> a policy. No torch."""
