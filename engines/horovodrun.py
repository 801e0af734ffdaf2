"""Horovod's launcher, mended for this stack. `make install` has the command `horovodrun` start here."""

import argparse
import sys
from functools import partialmethod

import numpy as np
from horovod.runner.launch import run_commandline

if __name__ == "__main__":
    vars(np).setdefault("bool", bool)  # it imports MXNet, to see how Horovod was built
    # Its parser would refuse train.py's --network, as an ambiguous abbreviation of its own flags.
    without_abbreviations = partialmethod(argparse.ArgumentParser.__init__, allow_abbrev=False)
    argparse.ArgumentParser.__init__ = without_abbreviations  # type: ignore[assignment, method-assign]
    sys.argv.insert(1, "--binding-args=--bind-to none --map-by slot")  # Open MPI 5 takes its own with two dashes only
    run_commandline()
