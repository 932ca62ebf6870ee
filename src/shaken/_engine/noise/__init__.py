"""What one draw does to weights, pixels or the view."""
