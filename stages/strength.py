from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Argument, Option

from .terminal import say, show_table, start_work


def strength(
    model: Annotated[Path, Argument(help="A checkpoint.")],
    target: Annotated[str, Option(help="A labelled domain, folder or list file.")],
    eps: Annotated[list[str], Option(help="An L∞ budget, such as 8/255; repeats.")],
    limit: Annotated[int, Option(min=1, help="The size of the seeded sample.")] = 1000,
) -> None:
    """Compare the strength of our attacks with torchattacks' and foolbox's, on one model."""
    from srouda_core.config.names import parse_eps, show_eps
    from srouda_core.errors import UserError

    budgets = [parse_eps(text) for text in eps]
    progress = start_work()
    from srouda_core.benchmark.strength import strength_rows
    from srouda_core.evaluation.trial import seeded_sample
    from srouda_core.evaluation.unseen import unseen_images
    from srouda_core.hardware import pick_device, seeded
    from srouda_core.models.checkpoint import read_checkpoint

    checkpoint, device = read_checkpoint(model), pick_device()
    with TemporaryDirectory() as scratch, seeded(0, device):
        images = unseen_images(checkpoint, target, Path(scratch), progress)
        batch = images.batch(seeded_sample(images, limit, 0), device)
        if batch.labels is None:
            raise UserError(f"--target: {target} has no labels. Name images in class folders.")
        classifier = checkpoint.model.to(device)
        rows = [row for budget in budgets for row in strength_rows(classifier, batch.images, batch.labels, budget)]
    columns = ["clean", "ours", "peer"]
    cells = [[row["attack"], show_eps(row["eps"]), *(f"{100 * row[key]:.2f}" for key in columns)] for row in rows]
    show_table(f"{model} on {target}", ["attack", "ε", *columns], cells)
    say(f"Accuracy in % on {len(batch.labels):,} images; lower is stronger.", style="dim")
