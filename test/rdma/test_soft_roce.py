import sys

import pytest

from rdma import vm
from support.stages import require

GUEST_TIMEOUT_S = 420


@pytest.mark.stage("integration")
@pytest.mark.timeout(GUEST_TIMEOUT_S + 300)  # the first run also downloads
def test_mooncake_conforms_over_rdma(tmp_path):
    require("mooncake.engine")
    # The checkout is read-only in the guest, and each plugin takes seconds to import there.
    command = ["env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
    command += ["-v", "--color=no", "--tb=short", "--durations=8", "test/rdma/guest_suite.py"]
    succeeded, printed = vm.run(command, tmp_path, GUEST_TIMEOUT_S)
    print(printed)
    assert succeeded
    assert "test_the_bytes_cross_the_rdma_device PASSED" in printed
