import os
import platform
import subprocess
import sys

import pytest

STEPS = """
import resource
from vitmask.distributed.allocator import keep_freed_memory

keep_freed_memory()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [b"1" * 2**20 for _ in range(50)]
    del activations
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_step_reuses_the_pages_of_the_last_unless_the_user_has_tuned_malloc():
    def page_faults(**tuning):
        env = {key: value for key, value in os.environ.items() if not key.startswith(("MALLOC_", "GLIBC_"))}
        return int(subprocess.check_output([sys.executable, "-c", STEPS], env=env | tuning))

    assert 10 * page_faults() < page_faults(MALLOC_TRIM_THRESHOLD_="0")
