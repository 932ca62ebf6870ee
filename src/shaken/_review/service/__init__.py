"""A gate behind HTTP, with its log and its review page."""
