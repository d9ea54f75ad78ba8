"""Notes the site whose paths a job names, so that placement prefers it."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from gridmanager.intake.admission import Occasion
from gridmanager.jobs.locations import AT_SITE
from gridmanager.sandbox.whereabouts import DATA_SITE, MUCH_DATA

_ATTRIBUTES = ("TransferInput", "TransferOutputRemaps", "OutputDestination")
_HOST = re.compile(rf"(?:^|[,=])\s*{AT_SITE}://([\w.-]+)/", re.A)


def note_data_site(ad: dict[str, Any], occasion: Occasion) -> None:
    """Inputs come before destinations. Their size is not known, and is taken to be large."""
    if ad.keys().isdisjoint(_ATTRIBUTES):
        return
    shared = occasion.shared or {}
    for name in _ATTRIBUTES:
        if "://" in (text := str(ad.get(name, shared.get(name)))) and (sites := _HOST.findall(text)):
            ad.update({DATA_SITE: Counter(sites).most_common(1)[0][0], MUCH_DATA: True})
            return
    if DATA_SITE in shared:
        ad.update({DATA_SITE: None, MUCH_DATA: None})
