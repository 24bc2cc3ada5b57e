"""For a probe to call in the scheduler: what the server's figures are made from."""


def widths_of(probe):
    return dict(probe.attached.budget.plan.widths)


def seconds_in_the_savings(probe):
    """The time of all steps that count towards the time saved."""
    ledger = probe.attached.switch.ledger
    ledger.settle()
    return [each.compared + each.unvalued_seconds for each in ledger.savings]
