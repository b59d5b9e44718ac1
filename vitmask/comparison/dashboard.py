from vitmask.comparison.publishing import SECTIONS as SECTIONS  # FORWARD
from vitmask.comparison.publishing import build_workspace as build_workspace  # FORWARD
