"""What a client is told of its limits."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from llmgate import GatewayError, Hold, Quota, Retry
from llmgate.builtin.limits.caps import Cap


def refusal(hold: Hold, caps: Mapping[Quota, Cap]) -> GatewayError:
    def wait(quota: Quota) -> float:
        return hold.counts[quota][1] - time.time() if quota.seconds else 1

    full = [quota for quota, amount in hold.amounts.items() if hold.counts[quota][0] + amount > quota.limit]
    quota = max(full, key=wait)
    cap, seconds = caps[quota], max(wait(quota), 0.001)
    scope = f" on {cap.pattern!r}" if cap.pattern else ""
    asked = f", and this call may need {hold.amounts[quota]}" if cap.unit == "tokens" else ""
    other_way = ", or ask for fewer tokens" if asked and hold.counts[quota][0] < quota.limit else ""
    who = "This caller" if cap.team is None else f"The team {cap.team!r}"
    message = (
        f"{who} is at its limit of {cap.limit} {cap.option.replace('_', ' ')}{scope} ({cap.option}): "
        f"{hold.counts[quota][0]} are in use{asked}. Try again in {math.ceil(seconds)} s{other_way}."
    )
    retry, headers = Retry.OTHER_MODEL | Retry.WAIT, quota_headers(hold, caps)
    return GatewayError(429, message, code="rate_limit_exceeded", retry=retry, retry_after=seconds, headers=headers)


def quota_headers(hold: Hold, caps: Mapping[Quota, Cap]) -> dict[str, str]:
    """OpenAI's, for the quota of each unit that has the least left."""
    headers = {}
    for quota in sorted(filter(hold.amounts.get, hold.amounts), key=lambda quota: hold.counts[quota][0] - quota.limit):
        (count, resets), unit = hold.counts[quota], caps[quota].unit
        headers[f"x-ratelimit-limit-{unit}"] = str(quota.limit)
        headers[f"x-ratelimit-remaining-{unit}"] = str(max(quota.limit - count, 0))
        headers[f"x-ratelimit-reset-{unit}"] = "".join(_duration(resets - time.time() if quota.seconds else 1))
    return headers


def allowance(cap: Cap, used: int, resets: float) -> dict[str, Any]:
    return {
        "name": cap.option.replace("_", " ") + (f" on {cap.pattern!r}" if cap.pattern else ""),
        "team": cap.team,
        "limit": cap.limit,
        "used": used,
        "left": max(cap.limit - used, 0),
        "currency": None,
        "resets": resets if used and resets < math.inf else None,
    }


def _duration(seconds: float) -> Iterator[str]:
    """As in `1h0m5s`."""
    minutes, whole = divmod(max(math.ceil(seconds), 0), 60)
    if minutes >= 60:
        yield f"{minutes // 60}h"
    if minutes:
        yield f"{minutes % 60}m"
    yield f"{whole}s"
