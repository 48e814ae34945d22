"""The image job under Horovod, for PyTorch.

mpirun -np 2 python appendix/horovod/train.py
"""

from __future__ import annotations

import horovod.torch as hvd
import torch
import torch.nn.functional as F
from torch import nn

from appendix.folder_job import GROUPS, MAX_GRAD_NORM, WIDTHS, FolderJob, Samples, flags, wants_gpu


class Stage(nn.Module):
    """As in the book's small ResNet, with GroupNorm, which does not mind how the batch is split."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.shrink = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.MaxPool2d(2),
            nn.GroupNorm(GROUPS, outputs),
            nn.ReLU(),
        )
        self.branch = nn.Sequential(
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
            nn.Identity(),  # no pooling here, so that the result can be added to the input
            nn.GroupNorm(GROUPS, outputs),
            nn.ReLU(),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.shrink(x)
        return x + self.branch(x)


def main() -> None:
    args = flags(__doc__, "horovod").parse_args()
    hvd.init()
    gpu = wants_gpu(torch.cuda.is_available())
    device = torch.device(f"cuda:{hvd.local_rank()}" if gpu else "cpu")
    if gpu:
        torch.cuda.set_device(device)
    job = FolderJob(args, hvd.rank(), hvd.size(), gpu)

    # The ranks' seeds may differ, because rank 0's weights are broadcast below.
    torch.manual_seed(args.seed + hvd.rank())
    model = nn.Sequential(
        Stage(3, WIDTHS[0]),
        Stage(WIDTHS[0], WIDTHS[1]),
        Stage(WIDTHS[1], WIDTHS[2]),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Linear(WIDTHS[2], len(job.classes)),
    ).to(device, torch.float64 if args.precision == "fp64" else torch.float32)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    # Where DDP wraps the model, Horovod wraps the optimizer.
    sgd = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, nesterov=True)
    optimizer = hvd.DistributedOptimizer(sgd, model.named_parameters())

    def forward(samples: Samples) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = (torch.from_numpy(array).to(device) for array in job.read(samples))
        return model(images.permute(0, 3, 1, 2).contiguous()) / 8, labels

    for step, samples in enumerate(job.batches(hvd.rank()), start=1):
        loss = F.cross_entropy(*forward(samples))
        optimizer.zero_grad()
        loss.backward()  # each gradient's all-reduce starts in here
        optimizer.synchronize()  # wait for them, or we would clip this rank's own gradients
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        lr = job.learning_rate(step)
        optimizer.param_groups[0]["lr"] = lr
        with optimizer.skip_synchronize():
            optimizer.step()
        if job.logs(step):
            # A mean of means is right here, because all ranks have equally many samples.
            mean = hvd.allreduce(loss.detach())
            job.record.log(step, loss=mean.item(), grad_norm=grad_norm.item(), lr=lr)

    totals = torch.zeros(2, dtype=torch.float64, device=device)
    with torch.no_grad():
        for samples in job.held_out(hvd.rank(), hvd.size()):
            logits, labels = forward(samples)
            totals[0] += F.cross_entropy(logits, labels, reduction="sum")
            totals[1] += (logits.argmax(dim=1) == labels).sum()
    if hvd.rank() == 0:
        torch.save(model.state_dict(), f"{args.out}/model.pt")
    job.finish(*hvd.allreduce(totals, op=hvd.Sum).tolist())


if __name__ == "__main__":
    main()
