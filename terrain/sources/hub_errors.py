"""What the Hub's refusals mean, and which of them are worth another attempt."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from huggingface_hub import constants, errors

from terrain.errors import TerrainError, first_line

# Set to years, to mean never, it overflows the timer of each new connection.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 10**6)
RETRIED = (408, 429, 500, 502, 503, 504)  # as huggingface_hub does for downloads, though not for a listing
_LONGEST_WAIT = 30  # seconds


class Unavailable(TerrainError):
    """The Hub cannot be reached, or does not give this repository out. `brief` says which, in a few words."""

    def __init__(self, message: str, brief: str = "The Hub cannot be reached") -> None:
        super().__init__(message)
        self.brief = brief


def status_of(error: Exception) -> int | None:
    """The HTTP status behind an error; None if there was no answer."""
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def pause(error: Exception, seconds: float) -> None:
    """Wait before another attempt, and longer if the answer asks for that."""
    asked = error.response.headers.get("Retry-After", "") if isinstance(error, errors.HfHubHTTPError) else ""
    time.sleep(min(max(seconds, int(asked) if asked.isdecimal() else 0), _LONGEST_WAIT))


def persist[T](
    request: Callable[[], T], waits: Sequence[float], statuses: Sequence[int | None] = RETRIED
) -> T:
    """Repeat a request that fails with one of `statuses`, after each of the waits."""
    for seconds in waits:
        try:
            return request()
        except Exception as error:
            if status_of(error) not in statuses:
                raise
            pause(error, seconds)
    return request()


@contextmanager
def explained(repo: str) -> Iterator[None]:
    access = f"accept its terms at https://huggingface.co/{repo}, then run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError as error:
        raise Unavailable(f"{repo} is gated: {access}", "The Hub refuses this gated model") from error
    except errors.RevisionNotFoundError as error:
        raise TerrainError(f"{repo} has no such revision on the Hub") from error
    except errors.HFValidationError as error:
        raise Unavailable(f"{repo} is neither a path nor a Hub id") from error
    except errors.HfHubHTTPError as error:
        if (status := error.response.status_code) in RETRIED:
            brief = f"The Hub answered HTTP {status}"
            raise Unavailable(
                f"{repo} is not cached, and the Hub answers HTTP {status}; try later", brief
            ) from error
        raise Unavailable(
            f"the Hub does not give out {repo} (HTTP {status}). "
            f"Check the name; if it is gated or private, {access}",
            f"The Hub answered HTTP {status}",
        ) from error
    except Exception as error:  # the HTTP client, and so its exceptions, differ between hub releases
        if isinstance(error, OSError) and error.filename:
            raise
        raise Unavailable(
            f"cannot download {repo}, and it is not cached. Check the network ({first_line(error)})"
        ) from error
