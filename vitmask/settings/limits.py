from vitmask.settings.validation import MAX_PATCHES as MAX_PATCHES  # FORWARD
from vitmask.settings.validation import MAX_WORKERS as MAX_WORKERS  # FORWARD
