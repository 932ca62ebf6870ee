"""The table of labels that every guarantee rests on, with its groups and its ledger. No torch."""
