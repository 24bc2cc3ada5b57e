"""What only specdial's developers use. It is not in the wheel."""
