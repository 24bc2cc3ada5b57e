"""A live change to a switch that has no server around it."""

from specdial.control import changes


def update(switch, values):
    switch.change_to(changes.checked(switch, switch.settings.updated(values)))
