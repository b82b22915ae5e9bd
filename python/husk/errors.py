"""What Husk raises and warns."""


class HuskError(RuntimeError):
    """The base of every error that Husk itself raises."""


class CompileError(HuskError):
    """The compiler failed. The message ends with a command that reproduces it."""


class UnsupportedError(HuskError):
    """The program does something that Husk can't compile."""


class DeviceError(HuskError):
    """This machine can't run the program's kernels, or a call to the CUDA driver has failed."""


class FileError(HuskError):
    """A file can't be read or written, or can't hold what it is given."""


class HuskWarning(UserWarning):
    """Something runs through PyTorch, correctly but without Husk's speed."""
