"""Chooses the tests of `scripts/test --quick`: those marked `quick`, and each file's first that is not marked `slow`.

So a new file is in the quick run without anyone's having to add it.
"""


def quick_tests(items):
    firsts = {}
    for item in items:
        if not item.get_closest_marker("slow"):
            firsts.setdefault(item.path, item)
    return [item for item in items if item.get_closest_marker("quick") or item is firsts.get(item.path)]
