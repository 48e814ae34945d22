"""The image job under Horovod, for Keras.

mpirun -np 2 python appendix/horovod/train_keras.py
"""

from __future__ import annotations

import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf
from tensorflow import keras

from appendix import keras_resnet
from appendix.folder_job import MAX_GRAD_NORM, FolderJob, flags, wants_gpu


def main() -> None:
    args = flags(__doc__, "horovod-keras").parse_args()
    hvd.init()
    gpus = tf.config.list_physical_devices("GPU")
    gpu = wants_gpu(bool(gpus))
    tf.config.set_visible_devices([gpus[hvd.local_rank()]] if gpu else [], "GPU")
    job = FolderJob(args, hvd.rank(), hvd.size(), gpu)

    model = keras_resnet.build(job)
    sgd = keras.optimizers.legacy.SGD(args.lr, 0.9, nesterov=True, global_clipnorm=MAX_GRAD_NORM)
    model.compile(
        hvd.DistributedOptimizer(sgd),  # averages the gradients, before they are clipped
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )

    def log(done: int, logs: dict[str, float]) -> None:
        if job.logs(done + 1):
            job.record.log(done + 1, loss=logs["loss"], lr=logs["lr"])

    # Keras reports metrics once per epoch, so each step is made an epoch of its own.
    model.fit(
        (job.read(samples) for samples in job.batches(hvd.rank())),
        epochs=args.steps,
        steps_per_epoch=1,
        verbose=0,
        callbacks=[
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            hvd.callbacks.MetricAverageCallback(),  # before any callback that reads the metrics
            keras.callbacks.LearningRateScheduler(lambda done: job.learning_rate(done + 1)),
            keras.callbacks.LambdaCallback(on_epoch_end=log),
        ],
    )

    totals = np.zeros(2)
    for samples in job.held_out(hvd.rank(), hvd.size()):
        totals += len(samples) * np.array(model.test_on_batch(*job.read(samples)))
    if hvd.rank() == 0:
        model.save_weights(f"{args.out}/model.h5")
    job.finish(*hvd.allreduce(totals, op=hvd.Sum).numpy())


if __name__ == "__main__":
    main()
