"""Compiled functions on a Dask cluster. Needs ``pip install "dask[array,distributed]"``.

A compiled function pickles like a plain one. Each worker traces it on its first block, and workers
on one machine share the disk cache, so the C compiler runs once for all of them.
"""

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import framefuse


@framefuse.compile(fullgraph=True)
def brightness(block):
    return np.sqrt(block * block + 1.0) - 0.5 * block


@framefuse.compile(fullgraph=True)
def smooth(block):
    result = block.copy()
    result[1:-1] = 0.25 * block[:-2] + 0.5 * block[1:-1] + 0.25 * block[2:]
    return result


def main():
    image = np.random.default_rng(0).random((1024, 256))
    blocks = da.from_array(image, chunks=(32, 256))
    like = np.empty((0, 0))  # or Dask would call the function once more, to learn the result's type

    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster:
        with Client(cluster) as client:
            bright = blocks.map_blocks(brightness, meta=like).compute()
            smoothed = blocks.map_overlap(smooth, depth=(1, 0), boundary="reflect", meta=like)
            smoothed = smoothed.compute()
            workers = client.run(framefuse.stats).values()

    mirrored = np.pad(image, ((1, 1), (0, 0)), "symmetric")
    print("map_blocks agrees with NumPy:", np.array_equal(bright, brightness.__wrapped__(image)))
    print(
        "map_overlap agrees with NumPy:",
        np.array_equal(smoothed, smooth.__wrapped__(mirrored)[1:-1]),
    )
    graphs, hits = sum(w.graphs for w in workers), sum(w.disk_hits for w in workers)
    print(f"the workers made {graphs} graphs and took {hits} of them from the disk cache")


if __name__ == "__main__":
    main()
