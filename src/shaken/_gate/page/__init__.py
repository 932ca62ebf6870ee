"""The pages of gates and triages. No torch."""
