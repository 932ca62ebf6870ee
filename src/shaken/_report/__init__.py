"""Tables of numbers -> figures, one HTML page, and text for a terminal."""
