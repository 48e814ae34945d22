"""Image classifiers: the book's small ResNet, or any of torchvision's."""

import torch
from torch import nn

from common.errors import BadInput, suggest

SMALL_RESNET = "small-resnet"


def convolution(inputs: int, outputs: int, *, pool: bool = False) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel_size=3, padding=1, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class Stage(nn.Module):
    """Halve the picture, then refine it in a residual branch."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.shrink = convolution(inputs, outputs, pool=True)
        self.branch = convolution(outputs, outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.shrink(x)
        return x + self.branch(x)


class SmallResNet(nn.Module):
    """Seven layers, sized so that a laptop gets through CIFAR-10 in minutes."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.stages = nn.Sequential(Stage(3, 32), Stage(32, 64), Stage(64, 128))
        self.head = nn.Linear(128, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Maxima are large, so the logits are scaled down (David Page, How to Train Your ResNet).
        return self.head(self.stages(images).amax(dim=(2, 3))) / 8


def build_classifier(name: str, classes: int, shape: tuple[int, ...]) -> nn.Module:
    """A model with random weights that takes micro-batches of this shape."""
    model = SmallResNet(classes) if name == SMALL_RESNET else _torchvision(name, classes, shape[-1])
    # A trial on `meta`, where tensors have shapes and no data, costs no arithmetic.
    shapes_only = {key: value.to("meta") for key, value in model.state_dict().items()}
    try:
        with torch.random.fork_rng(devices=[]):
            torch.func.functional_call(model, shapes_only, torch.empty(shape, device="meta"))
    except (RuntimeError, ValueError, AssertionError) as error:
        raise BadInput(
            f"{name} cannot train on micro-batches of {shape[0]} image(s) of {shape[-1]} pixels "
            f"({error}). Raise --image-size or --micro-batch-size."
        ) from None
    return model


def _torchvision(name: str, classes: int, image_size: int) -> nn.Module:
    from torchvision import models

    known = models.list_models(module=models)
    if name not in known:
        hint = suggest(name, [SMALL_RESNET, *known])
        raise BadInput(f"unknown image --model {name!r}. {hint} For text, add --workload llm.")
    options: dict[str, int] = {"num_classes": classes}
    if name in ("googlenet", "inception_v3"):
        options |= {"aux_logits": False, "init_weights": True}
    if name.startswith("vit_") and image_size % int(name.rpartition("_")[2]) == 0:
        options |= {"image_size": image_size}
    return models.get_model(name, **options)
