"""Two ways from files to batches of N x size x size x 3 bytes and N labels."""

from typing import Any

import tensorflow as tf

from appendix.folder_job import Samples


def tf_data(samples: Samples, batch_size: int, size: int) -> Any:
    def read(path: Any, label: Any) -> tuple[Any, Any]:
        file = tf.io.read_file(path)
        image = tf.io.decode_jpeg(file, channels=3, dct_method="INTEGER_ACCURATE")  # reads PNG too
        side = tf.reduce_min(tf.shape(image)[:2])
        square = tf.image.resize_with_crop_or_pad(image, side, side)
        image = tf.image.resize(square, [size, size], antialias=True)
        return tf.saturate_cast(tf.round(image), tf.uint8), label

    paths = [path for path, _ in samples]
    labels = [label for _, label in samples]
    listed = tf.data.Dataset.from_tensor_slices((paths, labels))
    return listed.map(read, tf.data.AUTOTUNE).batch(batch_size).prefetch(tf.data.AUTOTUNE)


def dali(samples: Samples, batch_size: int, size: int, gpu: int | None) -> Any:
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.plugin.tf import DALIDataset

    paths = [path for path, _ in samples]
    labels = [label for _, label in samples]

    @pipeline_def(batch_size=batch_size, num_threads=4, device_id=gpu)
    def pipeline() -> tuple[Any, Any]:
        files, numbers = fn.readers.file(files=paths, labels=labels)  # in our order
        images = fn.decoders.image(files, device="cpu" if gpu is None else "mixed")
        images = fn.resize(images, size=[size, size], mode="not_smaller", subpixel_scale=False)
        label = numbers[0] if gpu is None else numbers[0].gpu()
        return fn.crop(images, crop=[size, size]), label

    with tf.device("/cpu:0" if gpu is None else f"/gpu:{gpu}"):
        return DALIDataset(
            pipeline(),
            batch_size=batch_size,
            output_shapes=((batch_size, size, size, 3), (batch_size,)),
            output_dtypes=(tf.uint8, tf.int32),
            device_id=gpu,
        )
