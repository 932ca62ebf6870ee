"""Manifests, atomic writes, format versions and tables. No torch."""
