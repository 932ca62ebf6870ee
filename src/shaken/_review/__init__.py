"""What reviewers say, and whether a promise holds by it. No torch."""
