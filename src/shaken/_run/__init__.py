"""What every job does around the engine: inputs, output, resuming, progress and Ray."""
