"""A policy and labelled images -> a cut with a guarantee. No torch."""
