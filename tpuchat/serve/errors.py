"""Errors in the format of OpenAI's API."""

from http import HTTPStatus
from typing import Any

from tpuchat import logs
from tpuchat.errors import Failure

# The field of a request for each part that the engine may blame, where the two names differ.
_FIELD_BY_PART = {
    "json_schema": "response_format",
    "thinking": "reasoning_effort",
    "template_args": "chat_template_kwargs",
}


class ApiError(Exception):
    """A refusal of one request. `param` names the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, status: int = HTTPStatus.BAD_REQUEST, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.param, self.status, self.code = message, param, status, code

    @property
    def is_server_error(self) -> bool:
        return self.status >= HTTPStatus.INTERNAL_SERVER_ERROR

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.is_server_error else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def unsupported(param: str, why: str) -> ApiError:
    return ApiError(f"{param} is not supported. {why}", param, code="unsupported_parameter")


def from_exception(error: Exception, prompt_field: str | None = None) -> ApiError:
    """Convert any exception to an ApiError. Bad input that names no field is blamed on `prompt_field`."""
    if isinstance(error, ApiError):
        return error
    problem = logs.client_problem(error)
    message = f"{problem.cause} {problem.fix}".strip()
    if not problem.bad_input:
        status = HTTPStatus.SERVICE_UNAVAILABLE if isinstance(error, Failure) else HTTPStatus.INTERNAL_SERVER_ERROR
        return ApiError(message, status=status)
    if problem.about == "context":
        return ApiError(message, prompt_field, code="context_length_exceeded")
    if param := _FIELD_BY_PART.get(problem.about, problem.about):
        return ApiError(f"{param}: {message}", param, code="unsupported_value")
    return ApiError(message, prompt_field)
