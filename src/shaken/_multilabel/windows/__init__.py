"""Finding several objects with a classifier, by looking at parts of a picture."""
