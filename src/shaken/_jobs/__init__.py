"""The jobs and their results. Each reads as the method itself."""
