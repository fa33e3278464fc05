"""The pinned releases, for the tests that compare text which other releases would write differently."""

import re
from importlib.metadata import version

from packaging.version import Version

from tests.support.paths import ROOT


def pins_in(text):
    """The release of each `name==release`, by name."""
    return dict(re.findall(r"([\w-]+)==([\d.]+)", text))


PINNED = pins_in((ROOT / "constraints.txt").read_text())


def unpinned(*names):
    """Those of these packages that are installed in another release, in words. A build such as `+cpu` is no other."""
    installed = {name: Version(version(name)).public for name in names}
    return " and ".join(f"{name} {release}" for name, release in installed.items() if release != PINNED[name])
