"""A gate -> one ONNX file that needs neither torch nor shaken."""
