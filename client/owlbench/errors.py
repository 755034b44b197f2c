"""The exception hierarchy."""

from collections.abc import Callable


class Parameter(str):
    """A keyword's name as one part of an error message, which each interface spells differently."""

    __slots__ = ()


class OwlbenchError(Exception):
    """The base class of owlbench's errors. The message is the concatenation of the arguments."""

    def __str__(self) -> str:
        return self.format_message("`{}`".format)

    def format_message(self, spell_parameter: Callable[[str], str]) -> str:
        """Return the message, with `spell_parameter` applied to each `Parameter` in it."""
        return "".join(
            spell_parameter(part) if isinstance(part, Parameter) else str(part) for part in self.args
        )


class InvalidInputError(OwlbenchError, ValueError):
    """An input is invalid. The message names the file or value, and the remedy."""


class InvalidImageError(InvalidInputError):
    """One image is invalid. Other images in its batch or stream are not affected."""


class ServerError(OwlbenchError):
    """A call failed for a reason other than its input."""


class UnavailableError(ServerError):
    """No server could be reached."""


class OverloadedError(ServerError):
    """The server's queue was full at every attempt."""


class DeadlineError(ServerError, TimeoutError):
    """The call exceeded its timeout."""


class AuthError(ServerError):
    """The server rejected the token."""
