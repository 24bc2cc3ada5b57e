"""The faults that a draft can have. Each rule takes a Review, reports to it and repairs it."""
