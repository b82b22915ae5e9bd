"""Several gloo ranks on the loopback interface."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def test_shards_match_one_process_and_a_dead_rank_is_noticed(tmp_path):
    command = [sys.executable, HERE / "ranks.py", tmp_path / "store"]
    ranks = [subprocess.Popen([*command, str(rank), "2"]) for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, -signal.SIGKILL]


def test_the_example_on_four_ranks():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    output = subprocess.check_output(
        [*command, HERE / "../../docs/examples/sharded_llama.py"], text=True
    )
    assert output.count("15 of 15 quantized products fused") == 4
    assert output.count("share: 0.25; same tokens: True") == 4
