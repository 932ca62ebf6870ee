"""Label sets: mosaics, score tables, thresholds and rules."""
