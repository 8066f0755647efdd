"""The one exception that callers need to catch."""


class CompileError(Exception):
    """The model cannot be compiled as asked, or its library gave a wrong result."""
