"""The parts of torch that a running program needs, private ones included, and what differs between its versions."""

import torch

from lampwork.support.pytorch.versions import warn_if_untested

warn_if_untested(torch.__version__)  # before any of those imports can fail
