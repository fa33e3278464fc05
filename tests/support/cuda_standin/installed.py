"""Importing this installs the stand-in, for a process that can only be told what to import."""

from tests.support.cuda_standin import install

install()
