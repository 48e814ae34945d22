"""The image job in TensorFlow: one process for a node's GPUs, or under srun one for each GPU.

python appendix/tensorflow/train.py --cpu-replicas 2
"""

import importlib.util
import json
import os
from typing import Any

import feeds
import keras
import tensorflow as tf

from appendix import keras_resnet
from appendix.folder_job import FolderJob, flags, wants_gpu
from appendix.record import refuse


def choose_strategy(gpus: list[Any], cpu_replicas: int) -> tuple[Any, int]:
    """The strategy, and this process's rank."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        tf.config.set_visible_devices(gpus, "GPU")
        cpu = tf.config.list_physical_devices("CPU")[0]
        parts = [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
        tf.config.set_logical_device_configuration(cpu, parts)
        devices = tf.config.list_logical_devices("GPU" if gpus else "CPU")
        return tf.distribute.MirroredStrategy(devices), 0

    local = int(os.environ["SLURM_LOCALID"])
    if gpus and local >= len(gpus):
        refuse("a task has no GPU of its own: make --ntasks-per-node equal --gpus-per-node")
    tf.config.set_visible_devices(gpus[local : local + 1], "GPU")
    # Each task must know the address of every other. The resolver reads Slurm's node list.
    port = int(os.environ.get("MASTER_PORT", 8888))
    # It uses the numbers of GPUs only to count tasks, and fails if it finds none: hence the 64.
    slurm = tf.distribute.cluster_resolver.SlurmClusterResolver(
        port_base=port, gpus_per_node=64, gpus_per_task=1, auto_set_gpu=False
    )
    cluster = slurm.cluster_spec().as_dict()  # sorted as text: node10 comes before node9
    rank = cluster["worker"].index(f"{os.environ['SLURMD_NODENAME']}:{port + local}")
    task = {"type": "worker", "index": rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy(), rank


def main() -> None:
    parser = flags(__doc__, "tensorflow")
    parser.add_argument("--loader", choices=("tf.data", "dali"), default="tf.data")
    parser.add_argument("--cpu-replicas", type=int, default=1, choices=range(1, 9), metavar="N")
    args = parser.parse_args()
    if args.loader == "dali" and not importlib.util.find_spec("nvidia.dali_tf_plugin"):
        refuse("--loader dali needs DALI's plug-in: see appendix/tensorflow/README.md")
    gpus = tf.config.list_physical_devices("GPU")
    if not wants_gpu(bool(gpus)):
        gpus = []
    strategy, rank = choose_strategy(gpus, args.cpu_replicas)
    job = FolderJob(args, rank, strategy.num_replicas_in_sync, bool(gpus))
    share = args.batch_size // job.replicas
    print(type(strategy).__name__, "with", job.replicas, "replica(s)", flush=True)

    with strategy.scope():  # variables made in here have a copy on each replica
        model = keras_resnet.build(job)
        # No global_clipnorm: Keras 3 would clip each replica's share, before they are added up.
        optimizer = keras.optimizers.SGD(args.lr, momentum=0.9, nesterov=True)
        optimizer.build(model.trainable_variables)

    def forward(pixels: Any, labels: Any) -> tuple[Any, Any]:
        logits = model(tf.cast(pixels, keras.backend.floatx()) / 64 - 2)
        return tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)), logits

    def on_each_replica(pixels: Any, labels: Any) -> Any:
        with tf.GradientTape() as tape:
            summed, _ = forward(pixels, labels)
            loss = summed / args.batch_size  # the global batch size, not this replica's share
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply(gradients)  # adds the replicas' gradients up, and steps
        return loss

    @tf.function
    def train_step(batch: Any) -> Any:
        return strategy.reduce("sum", strategy.run(on_each_replica, batch), axis=None)

    one_process = isinstance(strategy, tf.distribute.MirroredStrategy)
    on_device = args.loader == "dali" and one_process and bool(gpus)

    def feed(context: Any) -> Any:
        replica = context.input_pipeline_id
        samples = [sample for batch in job.batches(replica) for sample in batch]
        if args.loader == "dali":
            return feeds.dali(samples, share, args.image_size, replica if on_device else None)
        return feeds.tf_data(samples, share, args.image_size)

    modes = tf.distribute.InputReplicationMode
    options = tf.distribute.InputOptions(  # one pipeline for each replica
        experimental_replication_mode=modes.PER_REPLICA if one_process else modes.PER_WORKER,
        experimental_place_dataset_on_device=on_device,
        experimental_fetch_to_device=not on_device,
    )
    batches = iter(strategy.distribute_datasets_from_function(feed, options))
    for step in range(1, args.steps + 1):
        lr = job.learning_rate(step)
        optimizer.learning_rate = lr
        loss = train_step(next(batches))
        if job.logs(step):
            job.record.log(step, loss=loss, lr=lr)

    # Every process scores all held-out images, so none is left waiting for another.
    loss = correct = 0
    for pixels, labels in feeds.tf_data(job.val, share, args.image_size):
        summed, logits = forward(pixels, labels)
        loss += summed.numpy()
        correct += (logits.numpy().argmax(axis=1) == labels.numpy()).sum()
    if rank == 0:
        model.save_weights(f"{args.out}/model.weights.h5")
    job.finish(loss, correct)


if __name__ == "__main__":
    main()
