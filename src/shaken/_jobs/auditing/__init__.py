"""The audit: shake, count the votes, and compare runs."""
