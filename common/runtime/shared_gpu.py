"""--share-gpu: persuading NCCL to take two ranks on one GPU, which it normally refuses."""

import socket

from common.errors import BadInput
from common.runtime.launcher import Launch

WARNING = "the ranks share a GPU and take turns on it, so this run's speed means nothing."


def shared_gpu_index(launch: Launch, visible: int) -> int:
    if max(launch.local_size, launch.local_rank + 1) > 2 * visible:
        raise BadInput(
            f"--share-gpu allows two ranks on a GPU, and {visible} GPU(s) are visible. Start at "
            f"most {2 * visible} ranks on a node."
        )
    return launch.local_rank % visible


def nccl_settings(nccl_version: tuple[int, ...], rank: int) -> dict[str, str]:
    """Environment variables, which NCCL reads when the process group is made."""
    settings = {
        "NCCL_MAX_CTAS": "2",  # both ranks' kernels must fit on the card, or they would hang
        "NCCL_NVLS_ENABLE": "0",  # NCCL aborts if this is forced on for ranks that share a card
    }
    if nccl_version >= (2, 30):
        return settings | {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}
    # Older versions object only if both the host and the card are the same. As two pretend
    # hosts, the ranks talk through sockets.
    return settings | {"NCCL_HOSTID": f"{socket.gethostname()}-rank{rank}", "NCCL_NET": "Socket"}
