"""The errors that calls raise, the same in process and over RPC."""


class SchedulerError(Exception):
    """The base of them all. Raised itself when a plugin or the scheduler breaks."""


class NoValidHost(SchedulerError):
    """No host can take the request. The message counts the causes and names no host."""


class InvalidRequest(SchedulerError):
    """A request, report or argument is malformed."""


class InvalidPolicy(SchedulerError):
    """A fleet file is malformed or contradicts itself."""


class InvalidConfig(SchedulerError):
    """An option or a configuration file cannot be used."""


class Conflict(SchedulerError):
    """The call clashes with a claim, or with the state of its devices."""


class NotFound(SchedulerError):
    """There is no such host or claim."""


class Forbidden(SchedulerError):
    """The caller's context does not allow the call."""


class Unavailable(SchedulerError):
    """The broker, a worker or the ledger is out of reach. The call is safe to repeat."""
