"""What every export prints: the file's interface, size and speed, and its score beside the original's."""

from collections.abc import Iterator

from treadle.vision.comparison import cost, paired
from treadle.vision.export.samples import Sample
from treadle.vision.inference.predictor import Predictor
from treadle.vision.networks import familiarity
from treadle.vision.scoring.scores import Scores


def describe(original: Predictor, exported: Predictor) -> Iterator[str]:
    card, size = exported.card, cost.file_bytes(exported.path)
    shape, output = ", ".join(map(str, card.shape)), f"{exported.task.output_name} [batch, {len(card.class_names)}]"
    yield f"{exported.path}: images [batch, {shape}], float32 from 0 to 255 -> {output}"
    if card.familiarity:
        yield f"a second output, {familiarity.OUTPUT} [batch], is above 1 for an image unlike the training images"
    if card.thresholds:
        yield "a label applies if its probability is at least its entry in the metadata's `thresholds`"
    yield f"size: {cost.size_text(size)}, {size / cost.file_bytes(original.path):.2f} of {original.path.name}"
    yield f"time for one image: {cost.time_text(cost.seconds_for_one_image(exported))} in ONNX Runtime on this CPU"


def score(original: Predictor, exported: Predictor, sample: Sample) -> Iterator[str]:
    before, after = _scores(original, sample), _scores(exported, sample)
    if sample.why_not_held_out:
        yield f"no held-out score, since {sample.why_not_held_out}; compared on {sample.description}"
        yield paired.agreement_text(before, after)
        return
    yield from sample.chosen.data.notes
    metric, difference = original.task.default_metric, paired.difference(before, after)
    old, new = (metric.text(each.summary()[metric.key]) for each in (before, after))
    yield f"{metric.title}: {new}, against the original's {old}, on {sample.description}"
    yield (f"difference: {difference.text(metric)}; " if difference else "") + paired.agreement_text(before, after)
    if difference and difference.verdict(metric) == "worse" and old != new:
        yield "warning: the export scores worse than the original, by more than chance explains"


def _scores(predictor: Predictor, sample: Sample) -> Scores:
    with predictor.scored(sample.chosen.data, sample.chosen.images) as (scores, _):
        return scores
