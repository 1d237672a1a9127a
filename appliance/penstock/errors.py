"""The one exception that the command line turns into a message instead of a traceback.

Its text says what failed, on which object, and what to do.
"""


class PenstockError(Exception):
    """A failure that the user can understand and usually fix."""
