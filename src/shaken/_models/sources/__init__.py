"""What every source of models gives."""
