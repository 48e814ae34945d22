"""Chapter 01: the plainest complete training loop.

python 01_intro/train.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import common


@common.program
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="shapes", help="shapes, cifar10 or a folder of images")
    parser.add_argument("--epochs", type=int, default=4, help="passes over the data")
    parser.add_argument("--batch-size", type=int, default=64, help="images in a step")
    parser.add_argument("--lr", type=float, default=0.05, help="the size of a step")
    args = parser.parse_args()
    if args.epochs < 1 or args.batch_size < 1 or not args.lr > 0:
        parser.error("--epochs, --batch-size and --lr must be above zero")

    device = common.find_world(common.read_settings(["--precision", "fp32"])).device  # GPU or CPU
    torch.manual_seed(0)

    # A dataset is a list of (image, label). A loader stacks them into batches.
    train_set, val_set, classes = common.image_datasets(args.data)
    train_loader = DataLoader(train_set, args.batch_size, shuffle=True)
    val_loader = DataLoader(val_set, args.batch_size)

    # A model turns a batch of images, N x 3 x 32 x 32, into a score for each class, N x classes.
    model = nn.Sequential(
        nn.Conv2d(3, 16, kernel_size=3, padding=1),
        nn.MaxPool2d(2),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=3, padding=1),
        nn.MaxPool2d(2),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 64, kernel_size=3, padding=1),
        nn.MaxPool2d(2),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, len(classes)),
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9)

    for epoch in range(1, args.epochs + 1):
        model.train()
        total_loss = 0.0
        for images, labels in train_loader:
            images, labels = images.to(device), labels.to(device)
            loss = F.cross_entropy(model(images), labels)  # forward: how wrong is the model?
            optimizer.zero_grad()  # forget the last step's gradients
            loss.backward()  # backward: which way should each weight move?
            optimizer.step()  # move each a little that way
            total_loss += loss.item() * len(labels)

        # Judge it on images that it has never trained on.
        model.eval()
        correct = 0
        with torch.no_grad():
            for images, labels in val_loader:
                guesses = model(images.to(device)).argmax(dim=1)
                correct += (guesses == labels.to(device)).sum().item()

        mean_loss, accuracy = total_loss / len(train_set), correct / len(val_set)
        print(f"epoch {epoch}  loss {mean_loss:.4f}  accuracy {accuracy:.1%}", flush=True)


if __name__ == "__main__":
    main()
