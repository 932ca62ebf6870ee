"""Labels a whole pool in rounds: ask, learn and certify."""
