"""Which answers may be accepted unseen? A policy over a table of evidence, and its certificate."""
