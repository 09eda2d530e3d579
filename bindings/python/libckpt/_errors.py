"""The exception hierarchy."""

from libckpt._core import ErrorCode


class Error(Exception):
    """The base class of libckpt's errors."""

    code = ErrorCode.INVALID


class InvalidError(Error, ValueError):
    """An argument or a state cannot be used as given."""


class NotFoundError(Error, FileNotFoundError):
    """There is no checkpoint at the path."""

    code = ErrorCode.NOT_FOUND


class FileSystemError(Error, OSError):
    """A file system call failed, or the disk is full. The checkpoint itself may be intact."""

    code = ErrorCode.IO


class DamagedError(Error):
    """A digest does not match, or a file is missing, truncated or malformed."""

    code = ErrorCode.DAMAGED


class VersionError(Error):
    """The checkpoint needs a newer libckpt or PyTorch."""

    code = ErrorCode.VERSION


class MismatchError(Error):
    """The checkpoint does not match the target state, or the ranks made different calls."""

    code = ErrorCode.MISMATCH


class DeadlineError(Error, TimeoutError):
    """A rank did not arrive, or stopped making progress."""

    code = ErrorCode.TIMEOUT


class BusyError(Error):
    """Another running save has locked the path."""

    code = ErrorCode.BUSY


class ChangedError(Error):
    """The checkpoint was overwritten while it was being read."""

    code = ErrorCode.CHANGED


class DeviceError(Error):
    """A GPU is missing or failed, or the local GPU is ambiguous."""

    code = ErrorCode.DEVICE


class RankLostError(Error):
    """Another rank was interrupted, or the job's store is unreachable."""

    code = ErrorCode.INTERRUPTED


class LaunchError(Error):
    """The job was started in a way that would hang or fail."""

    code = ErrorCode.LAUNCH


class UnknownNameError(Error, KeyError):
    """The checkpoint has no tensor of that name."""

    __str__ = Error.__str__


def escape_surrogates(message: str) -> str:
    """Returns `message` with lone surrogates escaped, so that it can be encoded as UTF-8."""
    return message.encode(errors="backslashreplace").decode()


def summarize_error(error: BaseException) -> tuple[ErrorCode, str]:
    """Returns the error code and message that are sent to the other ranks."""
    if isinstance(error, Error):
        return error.code, escape_surrogates(str(error))
    return ErrorCode.INTERRUPTED, escape_surrogates(repr(error))


ERRORS_BY_CODE = {cls.code: cls for cls in reversed(Error.__subclasses__())}

for _cls in (Error, *Error.__subclasses__()):
    _cls.__module__ = "libckpt"  # The module name in tracebacks.
