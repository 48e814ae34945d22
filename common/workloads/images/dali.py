"""The `dali` loader: NVIDIA DALI decodes, resizes and augments, on the GPU if there is one."""

import io
from collections.abc import Iterable
from itertools import tee
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.plugin.pytorch import feed_ndarray
from PIL import Image

from common.sampling import Pick
from common.settings import Settings
from common.workloads.images import pictures
from common.workloads.images.augment import moves
from common.workloads.images.loaders import Batches, Loader
from common.workloads.images.sources import ImageSource
from common.workloads.workers import count_workers
from common.world import World


def define_graph(feed: Iterable[Any], size: int, *, encoded: bool, on_gpu: bool) -> Any:
    """Nothing runs here: each `fn` call adds a node to a graph that DALI's threads run."""
    # DALI's file reader would shuffle and shard in its own way. Feeding it our picks keeps a step
    # the same under every loader. The small arguments stay on the CPU, as DALI requires.
    images, mirror, corner = fn.external_source(source=feed, num_outputs=3)
    if encoded:
        # "mixed": the CPU parses a JPEG's header, and the GPU does the rest.
        images = fn.decoders.image(
            images, device="mixed" if on_gpu else "cpu", output_type=types.RGB
        )
    else:
        images = fn.reinterpret(images.gpu() if on_gpu else images, layout="HWC")
    images = fn.resize(images, size=[size, size], mode="not_smaller", subpixel_scale=False)
    images = fn.crop(images, crop=[size, size])
    images = fn.flip(images, horizontal=mirror)
    return fn.slice(
        images, start=corner, shape=[size, size], axes=[0, 1], out_of_bounds_policy="pad"
    )


def dali_loader(source: ImageSource, cfg: Settings, world: World) -> Loader:
    files, size = source.files, cfg.image_size

    def inputs(split: str, pick: Pick) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        images = [
            _encoded(source.path(split, index, files))
            if files
            else np.array(source.stored(split, index))
            for index in pick.indices
        ]
        mirror, corner = moves(pick, size)
        return images, mirror.astype(np.int32), corner.astype(np.int32)

    threads = max(1, count_workers(cfg, world))
    if not world.gpu and cfg.workers < 0:
        threads = world.cores

    def load(split: str, picks: Iterable[Pick]) -> Batches:
        ahead, now = tee(picks)
        pipeline = Pipeline(
            batch_size=cfg.micro_batch_size * len(world.devices),  # the most that a pick holds
            num_threads=threads,
            device_id=world.device.index if world.gpu else None,
        )
        with pipeline:
            feed = (inputs(split, pick) for pick in ahead)
            graph = define_graph(feed, size, encoded=bool(files), on_gpu=bool(world.gpu))
            pipeline.set_outputs(graph)
        pipeline.build()
        for pick in now:
            stream = torch.cuda.current_stream() if world.gpu else None
            batch = (pipeline.run(stream) if stream else pipeline.run())[0].as_tensor()
            # DALI reuses its buffers, so copy out. On torch's stream, the copy keeps its turn.
            pixels = torch.empty(batch.shape(), dtype=torch.uint8, device=world.device)
            feed_ndarray(batch, pixels, stream)
            yield pixels, world.put(torch.from_numpy(source.labels(split)[pick.indices]))

    return load


def _encoded(path: Path) -> np.ndarray:
    """The file's bytes. Rare kinds (CMYK, 16 bits, GIF) go through Pillow, as in other loaders."""
    file = io.BytesIO(path.read_bytes())
    with Image.open(file, formats=pictures.FORMATS) as image:
        usual = image.format in ("JPEG", "PNG") and image.mode in ("RGB", "L")
    if not usual:
        file = io.BytesIO()
        pictures.decode(path).save(file, "BMP")
    return np.frombuffer(file.getbuffer(), np.uint8)
