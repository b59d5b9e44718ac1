"""Errors that the user can act on. The command line prints them without a traceback."""


class VitmaskError(Exception):
    """The base of vitmask's errors. Each message names the cause and the remedy."""


class ConfigError(VitmaskError):
    """Settings that are wrong, or that do not fit this machine or each other."""


class ChosenOnTestError(ConfigError):
    """Something would choose by the score on a test split that only stands in for a validation split."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} would choose on the test images, since the data has no val/. Validate on a "
            "share of the training images with data.val_fraction=0.1, or name them with data.val_split=test."
        )


class AttentionError(VitmaskError, ValueError, RuntimeError):
    """A call that a backend cannot serve, or attention that cannot be reached.

    It is also a RuntimeError because that is what torch's SDPA raises for such calls.
    """


class UnsupportedArgumentError(AttentionError, TypeError):
    """The model needs an SDPA argument that the user's function does not take."""


class WrongKernelError(AttentionError):
    """One of `masked_safe`'s fast kernels gave a wrong result in its self-test. It is never a refusal."""


class DataError(VitmaskError):
    """Images or labels that cannot be used as they are."""


class WeightsError(VitmaskError):
    """Weights that cannot be found, read safely, or fitted to the model."""


class RunError(VitmaskError):
    """A run directory that cannot be read, written or continued."""


class NonFiniteError(VitmaskError):
    """Training produced a NaN or an infinity. `module` is where it arose, and `remedy` what to try."""

    def __init__(self, message: str, step: int, module: str | None, remedy: str = "") -> None:
        super().__init__(message)
        self.step, self.module, self.remedy = step, module, remedy


class Interrupted(BaseException):
    """A signal stopped the run. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum, self.exit_code = signum, 128 + signum
