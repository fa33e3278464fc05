"""Checks the options that the benchmarks for a GPU share, before any time is spent."""

import argparse
import os

from tests.support.devices import why_unavailable


def require_device_and_folders(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if reason := why_unavailable(options.device):
        parser.error(f"--device {options.device}: {reason}")
    for file in filter(None, (options.json, options.markdown)):
        if not os.access(file.parent, os.W_OK):
            parser.error(f"cannot write to the folder {file.parent}")
