"""Getting a gate's evidence from the model."""
