"""All that only images need: sources, loaders, augmentation and models."""
