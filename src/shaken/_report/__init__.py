"""What every report is made of, and its HTML, text and figures. No torch."""
