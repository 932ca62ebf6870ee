"""The pages of thresholds and label sets. No torch."""
