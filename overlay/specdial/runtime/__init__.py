"""What every release shares: the switch and its status, and the draft's upkeep while off."""
