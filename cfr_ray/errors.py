"""The errors that cfr-ray raises on purpose."""


class CfrError(Exception):
    """Something failed that the caller's input does not explain. Commands exit with 1."""

    code = "failed"
    exit_status = 1


class InputError(CfrError):
    """The caller's data, settings or arguments are wrong. Commands exit with 2."""

    code = "bad_input"
    exit_status = 2


class DataError(InputError):
    """A data file cannot be used as it is."""

    code = "bad_data"


class SettingsError(InputError):
    """A setting is unknown, out of range, or at odds with the agent."""

    code = "bad_settings"


class NotFoundError(InputError):
    """The agent, release or expert does not exist."""

    code = "not_found"


class EndedError(NotFoundError):
    """The release existed, but `gc` or a purge has deleted its files.

    `purged` says that it held, or may have held, a domain that has been purged since.
    Whoever still has such a release in memory must stop answering from it.
    """

    def __init__(self, message: str, purged: bool = False) -> None:
        super().__init__(message)
        self.purged = purged


class TrainingError(CfrError):
    """Training failed, so nothing was released."""

    code = "training_failed"


class StorageError(CfrError):
    """Something that the agent stored is missing, damaged or out of reach."""

    code = "storage"


class DiskFullError(StorageError):
    """A disk has no room left. The message names the folder."""


class ChangedMeanwhileError(StorageError):
    """An alias moved while a release was being made, so that release would undo the move."""


class DivergedError(TrainingError):
    """The loss or the weights are not finite."""


class TeacherError(CfrError):
    """The teacher gave no answer that can be used. The message never holds its key.

    `status` is that of its HTTP reply, and `body` the error object in it, if there were such.
    """

    code = "teacher_failed"

    def __init__(
        self, message: str, status: int | None = None, body: dict[str, object] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.body = body

    @property
    def blames_request(self) -> bool:
        """Whether the teacher works, and refused just this request."""
        return self.status in (400, 413, 415, 422)


class BudgetSpentError(TeacherError):
    """The day's requests to the teacher are used up, so nothing was sent."""

    code = "teacher_budget_spent"


class NoJudgeError(InputError):
    """The scorer `judge` needs a verdict, and has no teacher that it may ask."""

    code = "no_judge"
