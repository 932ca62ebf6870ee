"""How a gate scores an image, as a pure function of evidence. No torch."""
