"""The book's small ResNet, for Keras 2 and 3.

GroupNorm stands in for BatchNorm, so that a result does not depend on how the batch is split.
"""

from __future__ import annotations

from typing import Any

import keras
from keras import layers

from appendix.folder_job import GROUPS, WIDTHS, FolderJob


def convolution(x: Any, width: int, *, pool: bool) -> Any:
    x = layers.Conv2D(width, 3, padding="same", use_bias=False)(x)
    if pool:
        x = layers.MaxPool2D()(x)
    x = layers.GroupNormalization(GROUPS)(x)
    return layers.ReLU()(x)


def build(job: FolderJob) -> Any:
    keras.backend.set_floatx(job.args.precision.replace("fp", "float"))
    keras.utils.set_random_seed(job.args.seed)
    images = keras.Input((job.args.image_size, job.args.image_size, 3))
    x = images
    for width in WIDTHS:
        x = convolution(x, width, pool=True)
        x = x + convolution(x, width, pool=False)
    x = layers.GlobalMaxPool2D()(x)
    logits = layers.Dense(len(job.classes))(x) / 8
    return keras.Model(images, logits)
