"""The gate: choose a score, certify a cut, and triage new images."""
