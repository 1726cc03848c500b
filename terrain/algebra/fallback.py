"""Do again on the CPU what a GPU could not."""

import sys
from collections.abc import Callable

from terrain.algebra.devices import card_failed
from terrain.errors import first_line
from terrain.files import without_home
from terrain.terminal import plain


def or_on_cpu[T](
    work: Callable[[str], T], device: str, on_fallback: Callable[[str], None] | None = None
) -> T:
    """Run `work(device)`; if the card is full or unusable, say so in one line and run `work("cpu")`.

    Args:
        work: Takes a device, and can start again from the beginning.
        device: What `pick_device` returned.
        on_fallback: Is told the cause.

    Returns:
        What `work` returns.

    Example:
        features = or_on_cpu(lambda device: encode(pictures, device), terrain.pick_device())
    """
    try:
        return work(device)
    except Exception as error:
        if device.endswith("cpu") or not card_failed(error):
            raise
        cause = without_home(first_line(error)).partition(". ")[0]
    print(plain(f"{device} cannot do this ({cause}), so it runs on the CPU"), file=sys.stderr)
    if on_fallback:
        on_fallback(cause)
    return work("cpu")
