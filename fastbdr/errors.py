"""The exception that the command line reports in one line, without a traceback."""


class InputError(ValueError):
    """An input file or a command-line option is invalid. The message gives the cause and a fix."""
