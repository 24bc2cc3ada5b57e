"""The errors that specdial shows to people."""

from collections.abc import Callable, Iterable


class SpecdialError(ValueError):
    """Its message names the cause and the way out, so it is printed without a traceback."""

    @property
    def reasons(self) -> list[str]:
        return [str(self)]


class SeveralError(SpecdialError):
    """Each of its arguments is a reason of its own."""

    @property
    def reasons(self) -> list[str]:
        return list(self.args)

    def __str__(self) -> str:
        return "\n".join(self.args)


class ContractError(AssertionError):
    """The CPU back end met what a GPU kernel forbids. The message starts with the rule's name."""


def refuse(errors: Iterable[SpecdialError]) -> None:
    """Raises them as one, if there are any, so that a user can mend them all in one go."""
    errors = list(errors)
    reasons = dict.fromkeys(reason for error in errors for reason in error.reasons)
    if errors:
        raise errors[0] if len(reasons) == 1 else SeveralError(*reasons)


def check_all(*checks: Callable[[], object]) -> None:
    """Runs each, also after one has failed."""
    errors = []
    for check in checks:
        try:
            check()
        except SpecdialError as error:
            errors.append(error)
    refuse(errors)
