"""What a server tells of the switch: its metrics, and `auto`'s state file."""
