"""Lloyd's iteration in other GPU libraries, in float32. Each function runs a given number of iterations."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import torch

type Peer = Callable[[torch.Tensor, torch.Tensor, int], None]

CHUNK_POINT_COUNT = 2**24


def run_pytorch(points: torch.Tensor, centres: torch.Tensor, iteration_count: int) -> None:
    """Compute the distances and the sums as matrix products, which is faster than `cdist` and `index_add_`."""
    for _ in range(iteration_count):
        sums = torch.zeros_like(centres)
        counts = torch.zeros(len(centres), device=centres.device)
        for chunk in points.split(CHUNK_POINT_COUNT):
            labels = torch.addmm(centres.square().sum(1)[:, None], centres, chunk.T, alpha=-2).argmin(0)
            members = (labels == torch.arange(len(centres), device=centres.device)[:, None]).float()
            sums += members @ chunk
            counts += members.sum(1)
        centres = sums / counts.clamp(min=1)[:, None]
    torch.cuda.synchronize()


def run_flash_kmeans(points: torch.Tensor, centres: torch.Tensor, iteration_count: int) -> None:
    import_module("flash_kmeans").batch_kmeans_Euclid(
        points[None], len(centres), max_iters=iteration_count, init_centroids=centres[None]
    )
    torch.cuda.synchronize()


def list_installed_peers() -> dict[str, Peer]:
    return {"PyTorch": run_pytorch} | ({"flash-kmeans": run_flash_kmeans} if find_spec("flash_kmeans") else {})
