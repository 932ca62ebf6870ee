"""Anything -> Classifier: a module, its preprocessing and its class names."""
