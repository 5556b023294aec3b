"""The `dial` command's work: train on several domains, and test on unseen ones."""

from pathlib import Path

from .config.schema import Generalisation, Settings
from .evaluation.evidence import measure, threat_for
from .evaluation.records import Metrics
from .files import code_fingerprint, fingerprint
from .models.checkpoint import read_checkpoint, save_model
from .progress import Progress
from .records import Record
from .run_folder import RunFolder
from .training.generalisation import coloured_set, generalisation_loop


class GeneralisationMetrics(Record):
    format: int = 2
    flags: Generalisation
    domains: dict[str, dict[str, Metrics]]  # for each test domain, on the training digits and on unseen ones


def generalise(
    flags: Generalisation, settings: Settings, out: Path, keep_model: bool, progress: Progress
) -> GeneralisationMetrics:
    # An earlier model must not stay beside figures that are not its own.
    results = ["metrics.json", *["model.safetensors"] * (keep_model or (out / "model.safetensors").exists())]
    folder = RunFolder(out, results)
    with folder.claimed():
        work = folder.stage("dial", fingerprint(flags, settings.precision, code_fingerprint("training.generalisation")))
        model, loop = generalisation_loop(flags, settings.precision, work / "state.safetensors", progress)
        loop.run()
        save_model(work / "model.safetensors", model, settings=flags.model_dump(), eps=flags.dial_epsilon)
        checkpoint = read_checkpoint(work / "model.safetensors")
        threat = threat_for(checkpoint.record, settings)
        metrics = GeneralisationMetrics(flags=flags, domains={})
        for domain in sorted(set(flags.te_d)):
            sets = {"training_digits": coloured_set([domain], False), "unseen_digits": coloured_set([domain], True)}
            metrics.domains[str(domain)] = {
                name: measure(checkpoint, images, settings, threat, progress).metrics for name, images in sets.items()
            }
        metrics.write_json(work / "metrics.json")
        folder.publish({name: work / name for name in results})
    return metrics
