"""The pages of audits, comparisons and suspect labels. No torch."""
