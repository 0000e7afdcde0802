"""What a node's failed call means, in words for the site's operator."""

import time
from email.utils import parsedate_to_datetime

import httpx

from drf_flower.flower.internals import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE

_LONGEST_ASKED_WAIT = 60  # seconds


def is_passing(error: httpx.HTTPError) -> bool:
    """Whether the call that failed with `error` may succeed if it is made again as it is."""
    if not isinstance(error, httpx.HTTPStatusError):
        return True
    # A stock SuperLink answers 500 while a large model locks its database.
    return error.response.is_server_error or error.response.status_code in (408, 429)


def seconds_asked_for(error: httpx.HTTPError) -> float:
    """The wait that the server asked for with `error`, if any."""
    if not isinstance(error, httpx.HTTPStatusError):
        return 0
    asked = error.response.headers.get("retry-after", "")
    return min(float(asked), _LONGEST_ASKED_WAIT) if asked.isdecimal() else 0


def stop_if_proxy_wants_password(error: httpx.HTTPError) -> None:
    """Raise ConnectionError if that is what `error` says. Trying on could lock an account."""
    if isinstance(error, httpx.ProxyError) and str(error).startswith("407"):
        raise ConnectionError(
            "this network's proxy wants a user name and password, or refused those given. Set "
            "HTTPS_PROXY=http://USER:PASSWORD@HOST:PORT, and start again"
        ) from None


def _clock_fault(response: httpx.Response) -> str | None:
    try:
        ahead = time.time() - parsedate_to_datetime(response.headers["date"]).timestamp()
    except (KeyError, ValueError):
        return None
    if ahead > SYSTEM_TIME_TOLERANCE:
        return f"more than {SYSTEM_TIME_TOLERANCE} seconds fast"
    if -ahead > TIMESTAMP_TOLERANCE:
        return f"more than {TIMESTAMP_TOLERANCE // 60} minutes slow"
    return None


def _explain_status(response: httpx.Response, address: str) -> str:
    status = response.status_code
    if status == httpx.codes.UNAUTHORIZED and (fault := _clock_fault(response)):
        return f"This machine's clock is {fault} by the coordinator's. Set the one that is wrong."
    if status == httpx.codes.UNAUTHORIZED:
        return f"The coordinator at {address} does not know this key. Does it run the same study?"
    if status == httpx.codes.PRECONDITION_FAILED:
        return "The SuperLink has not registered this key, or still holds it for another node."
    if status == httpx.codes.FORBIDDEN:
        return "The coordinator's run has ended, and a message of it was dropped."
    return f"{address} answers {status} {httpx.codes.get_reason_phrase(status)}."


def explain(error: Exception, address: str) -> str:
    """Why a call to the coordinator at `address` failed with `error`."""
    if isinstance(error, httpx.HTTPStatusError):
        cause = _explain_status(error.response, address)
    elif isinstance(error, httpx.ProxyError):
        cause = f"This network's proxy does not connect to {address}: {error}."
    elif "CERTIFICATE_VERIFY_FAILED" in str(error):
        cause = (
            f"The certificate at {address} is not the study's, or is out of date. The coordinator "
            f"may run another study, or a proxy may inspect TLS: {error}."
        )
    elif isinstance(error, httpx.TimeoutException):
        cause = f"The connection to {address} has stalled, or a firewall drops it."
    elif isinstance(error, httpx.HTTPError):
        cause = f"The coordinator at {address} is not running, or cannot be reached: {error}."
    else:
        cause = f"What came from {address} cannot be used: {error}."
    return f"{cause} This site keeps trying."
