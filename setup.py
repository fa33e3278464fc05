"""Tells setuptools where the packages are. All else is in pyproject.toml.

Each layer is a top-level folder that installs under `dscc`. It is read from that folder and not through its link in
`dscc/`, which in a checkout without symlinks is a text file.
"""

from setuptools import find_packages, setup

LAYERS = ("schedules", "passes", "compiler", "runtime")

folders = {"dscc": "dscc"} | {f"dscc.{layer}": layer for layer in LAYERS}
subpackages = {f"{package}.{name}" for package, folder in folders.items() for name in find_packages(folder)}

setup(packages=sorted({*folders, *subpackages}), package_dir=folders)
