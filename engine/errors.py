"""One family of errors. Each says what went wrong and what to do about it."""


class Error(Exception):
    """Something that the user can put right. `code` names the kind."""

    code = "error"

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message, fix)
        self.message, self.fix = message, fix

    def __str__(self) -> str:
        return f"{self.message} {self.fix}".strip()


class BadSetting(Error, ValueError):
    code = "bad_setting"


class BadCheckpoint(Error):
    code = "bad_checkpoint"


class Unsupported(Error):
    code = "unsupported"


class NotNative(Exception):
    """A config asks for something that our own engine lacks. The argument names it."""


class ModelNotFound(Error):
    code = "model_not_found"


class HubFailure(Error):
    code = "hub_failure"


class DoesNotFit(Error):
    code = "does_not_fit"


class FitUnknown(DoesNotFit):
    """The plan is a guess. An engine starts only if the guess fits."""

    code = "fit_unknown"


class DiskFull(DoesNotFit):
    code = "disk_full"


class BadRequest(Error, ValueError):
    code = "invalid_value"

    def __init__(self, message: str, fix: str = "", parameter: str | None = None) -> None:
        super().__init__(message, fix)
        self.parameter = parameter


class ContextExceeded(BadRequest):
    code = "context_length_exceeded"


class TooManyPictures(BadRequest):
    """Like a full context, it is mended by dropping old turns."""


class EngineFailure(Error):
    code = "engine_failure"


class StepFailure(EngineFailure):
    """A step's results cannot be trusted. Its replies end, and the engine goes on."""


class NotReady(Error):
    code = "not_ready"


def check_unicode(text: str, parameter: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        found = f"{parameter} has half of a surrogate pair at character {error.start}."
        raise BadRequest(found, "Send valid Unicode.", parameter) from None
    return text


def brief(value: object) -> str:
    """A value from outside, short enough to quote in a message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
