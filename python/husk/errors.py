"""What Husk raises and warns."""


class HuskError(RuntimeError):
    """The base of every error that Husk itself raises."""


class CompileError(HuskError):
    """The compiler failed. The message ends with a command that reproduces it."""


class UnsupportedError(HuskError):
    """The program does something that Husk can't compile."""


class DeviceError(HuskError):
    """There is no GPU that can run the program, or a call to its driver has failed."""


class HuskWarning(UserWarning):
    """Something runs through PyTorch, correctly but without Husk's speed."""
