"""Each way that a request can fail, with its status and the code that programs branch on."""

from collections.abc import Mapping

from oslo_log import log
from starlette.responses import JSONResponse

from scheduler import errors

LOG = log.getLogger(__name__)

STATUSES = {
    "InvalidRequest": 400,
    "InvalidPolicy": 400,
    "Unauthorized": 401,
    "Forbidden": 403,
    "NotFound": 404,
    "MethodNotAllowed": 405,
    "Conflict": 409,
    "NoValidHost": 409,
    "HintNotHonored": 409,
    "TooLarge": 413,
    "UnsupportedMediaType": 415,
    "InvalidConfig": 500,
    "SchedulerError": 500,
    "Unavailable": 503,
}


class Refused(Exception):
    """A failure that only HTTP has."""

    def __init__(self, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.code, self.headers = code, headers


def response_to(problem: Exception, request_id: str, is_trusted: bool) -> JSONResponse:
    code, message, headers = "SchedulerError", str(problem), None
    if isinstance(problem, Refused):
        code, headers = problem.code, problem.headers
    elif isinstance(problem, errors.SchedulerError):
        code = next(kind.__name__ for kind in type(problem).__mro__ if kind.__name__ in STATUSES)
        request_id = problem.request_id or request_id
    if STATUSES[code] >= 500:
        is_foreseen = isinstance(problem, errors.SchedulerError)
        LOG.error("%s failed: %s", request_id, problem, exc_info=None if is_foreseen else problem)
        # These name brokers, databases and workers' hosts.
        if not (is_trusted and is_foreseen):
            what = "is unavailable; repeat the call" if code == "Unavailable" else "failed"
            message = f"the scheduler {what}. Its log has the cause, under {request_id}"
    error = {"code": code, "message": message.encode(errors="replace").decode()}
    if isinstance(problem, errors.NoValidHost) and problem.earliest_start:
        error["earliest_start"] = problem.earliest_start
    return JSONResponse({"error": error | {"request_id": request_id}}, STATUSES[code], headers)
