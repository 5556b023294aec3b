"""The images on which a model is evaluated by hand."""

from pathlib import Path

import numpy as np

from ..data import splits
from ..data.domains import UNLABELLED, Domain, check_space
from ..data.shards import ImageSet, write_split
from ..errors import UserError
from ..models.checkpoint import Checkpoint
from ..progress import Progress


def unseen_images(checkpoint: Checkpoint, name: str, scratch: Path, progress: Progress) -> ImageSet:
    """A named domain's test split, or all images of a folder or list that the model did not train on."""
    model = checkpoint.model
    domain = Domain(name, "--target", progress, model.classes)
    check_space(scratch, 2 * len(domain.listing.paths) * int(np.prod(model.input_shape)))
    decoded = domain.decode(model.classes, model.input_shape, scratch)
    if domain.is_users:
        indices = splits.without(decoded, checkpoint.seen.numpy())
        if trained_on := len(decoded.labels) - len(indices):
            progress.note(f"{name}: {trained_on:,} image(s) were in the model's training data, and are left out.")
    else:
        indices = splits.held_out(decoded)
    labelled = indices[decoded.labels[indices] != UNLABELLED]
    if not len(indices):
        raise UserError(f"The model trained on every image of {name}. Name images that it has not seen.")
    write_split(scratch / "test", decoded, labelled if len(labelled) else indices, bool(len(labelled)))
    return ImageSet.open(scratch / "test")
