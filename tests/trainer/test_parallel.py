import os
import subprocess
import sys

import psutil
import pytest

from edgevox.core.errors import EdgevoxError
from edgevox_trainer.parallel import map_chunks, map_in_processes
from tests.support.waiting import TIMEOUT_S


@pytest.mark.parametrize("count", [0, 1, 50])
def test_chunked_outputs_keep_their_order(count):
    outputs = map_chunks(lambda chunk: [item for item in chunk for _ in range(item % 3)], range(count), 2, "")
    assert outputs == [item for item in range(count) for _ in range(item % 3)]


def test_worker_error_reaches_the_caller():
    def raise_error(item):
        raise EdgevoxError(f"in {os.getpid()}")

    with pytest.raises(EdgevoxError, match=r"^in \d+$") as error:
        list(map_in_processes(raise_error, range(4), 2, ""))
    assert str(error.value) != f"in {os.getpid()}"


def test_one_job_uses_one_thread():
    script = (
        "import joblib, threadpoolctl, torch; from edgevox_trainer.cli.main import limit_cores;"
        "limit_cores(1); print(joblib.cpu_count());"
        "print({torch.get_num_threads(), *(pool['num_threads'] for pool in threadpoolctl.threadpool_info())})"
    )
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"1\n{1}\n"


def test_workers_exit_when_their_parent_is_killed():
    script = (
        "import os, time; from edgevox_trainer.parallel import map_in_processes;"
        "list(map_in_processes(lambda _: (os.write(1, b'\\n'), time.sleep(600)), range(2), 2, ''))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        assert process.stdout.read(2) == b"\n\n"
        workers = psutil.Process(process.pid).children()
        process.kill()
        try:
            process.communicate(timeout=TIMEOUT_S)  # The pipe closes only when every worker has exited.
        except subprocess.TimeoutExpired:
            for worker in workers:
                worker.kill()
            raise
