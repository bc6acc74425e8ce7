"""A draft at half the resolution, the linear probe, and fine-tuning. Each leaves a model in the run directory.

The first two are not in checkpoints. A resumed run repeats them, from the feature cache if that is still there.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from treadle.engine.distributed import world_group
from treadle.vision.data.dataset import Images
from treadle.vision.data.loading.augment import Augmentation
from treadle.vision.data.loading.decode_pool import Decoders
from treadle.vision.data.splits.lineage import Lineage
from treadle.vision.data.splits.sampling import UNSCORED, Indices, balanced_order
from treadle.vision.job import Job
from treadle.vision.networks.card import Card
from treadle.vision.networks.network import Linear, Network
from treadle.vision.scoring.records import Record
from treadle.vision.training.epochs import Feed, Training, Watcher
from treadle.vision.transfer import resize_modes
from treadle.vision.transfer.features import Extractor, Progress
from treadle.vision.transfer.linear_probe import Choice, Mask, Probe
from treadle.vision.transfer.token_cache import TokenBatches, Tokens, transformer_for

log = logging.getLogger("treadle")

PROBE_IMAGES = 20_000
LEAST_JUDGES = 20
"""Fewer held-out images cannot tell two models apart."""
_DRAFT_IMAGES = 1000
_DRAFT_SECONDS = 40
_DRAFT_WORK, _PROBE_WORK = 1e8, 1e10
_CHUNK = 4096


class Stopped(BaseException):
    """The user has asked for a stop during a pass that has nothing to save."""


@dataclass(frozen=True)
class HeldOut:
    """Images, and the outputs of a model that has not trained on them."""

    images: Images
    outputs: Tensor


def draft_images(job: Job) -> int:
    return min(max(_DRAFT_IMAGES, 4 * len(job.data.class_names)), len(job.data.training), PROBE_IMAGES)


class Phases:
    """`publish` saves the network as the run's model, with what it has seen."""

    def __init__(
        self,
        job: Job,
        network: Network,
        cards: list[Card],
        threads: Decoders,
        watcher: Watcher,
        publish: Callable[[Lineage], None],
        stopping: Callable[[], bool],
    ) -> None:
        self._job, self._network, self._cards, self._inherited = job, network, cards, job.inherited
        self._watcher, self._publish, self._stopping = watcher, publish, stopping
        self._task, self._extractor = network.task, Extractor(job, network, threads)
        self._strata = network.task.strata(job.data.training.labels)
        self._order = balanced_order(self._strata, job.data.training.digests, job.recipe.seed)
        head = network.linear()
        self._prior = Linear(*(x.detach().float().cpu().clone() for x in head)) if head and network.continued else None
        self._tokens: Tokens | None = None
        self._validation_tokens: Tokens | None = None
        self._first_judges: HeldOut | None = None
        self.lineage = job.inherited
        self.held_out: HeldOut | None = None
        """What the model that is in the network has been judged on."""
        self.cross_validation: HeldOut | None = None
        """Of the linear probe."""
        self.tuned = False

    def draft(self, *, publishes: bool) -> None:
        """Make the first model, and choose how images are resized."""
        job, network, started = self._job, self._network, time.monotonic()
        rows = self._order[: draft_images(job)]
        drafts = [resize_modes.draft(card, network) for card in self._cards]
        if len(drafts) == 1 and (not publishes or (drafts == self._cards and len(rows) == len(self._order) <= 100)):
            return
        images = job.data.training.select(rows)

        def late(done: int) -> bool:
            return done >= 2 * len(self._task.names) and time.monotonic() - started > _DRAFT_SECONDS

        choices = list[float]()
        for card in drafts:
            progress = self._progress("first model" if publishes and not choices else "resizing")
            features = torch.empty(0)
            if publishes and not choices:
                features = self._extractor.features(card.view, images, progress, enough=late)
                probe, choice = self._quick_probe(features, rows[: len(features)])
                network.card = card
                network.set_linear(probe.fit(choice)[0])
                self._publish(self._inherited.after(head=images.digests[: len(features)]))
            if len(drafts) > 1:
                if len(features) < len(rows):
                    features = self._extractor.features(card.view, images, progress)
                    choice = self._quick_probe(features, rows)[1]
                choices.append(choice.loss)
        network.card = self._cards[int(np.argmin(choices)) if choices else 0]

    def probe(self, *, publishes: bool) -> Record | None:
        """Fit the head, and return its scores if any images are held out."""
        job, network, view = self._job, self._network, self._network.card.view
        training, validation = job.data.training, job.data.validation
        self._rows = rows = np.sort(self._order[:PROBE_IMAGES])
        if job.updates and (transformer := transformer_for(job, network, network.card)):
            self._tokens = Tokens.empty(training, transformer.prefix)
            self._validation_tokens = Tokens.empty(validation, transformer.prefix) if validation else None
        self.lineage = self._inherited.after(head=training.digests[rows])
        tokens = self._tokens and self._tokens.select(rows)
        features = self._extractor.features(view, training.select(rows), self._progress("features"), tokens=tokens)
        probe, folds = self._problem(features, rows), job.folds[rows]
        self._choice = probe.choose(folds, network.feature_widths, _PROBE_WORK)
        scored = job.recipe.folds and job.recipe.validation
        held = [folds == fold for fold in np.unique(folds[folds != UNSCORED])] if scored else []
        self._head, *others = probe.fit(self._choice, held)
        network.set_linear(self._head)
        if publishes:
            self._publish(self.lineage)
        if held:
            self._cross_validate(features, held, others)
        self.held_out = self._validated(validation, self._head) if validation else self.cross_validation
        return self._record(self.held_out)

    def fine_tune(self, training: Training, train: Callable[[Feed, Callable[[], None]], bool]) -> bool:
        """Train on from the probe, and leave the better model in the network. Return False if stopped before."""
        job, network = self._job, self._network
        digests, judges = job.data.training.digests, self._first_judges if job.cross_validates else self.held_out
        trained = ~np.isin(digests, judges.images.digests) if judges else np.ones(len(digests), bool)
        baseline = self._record(judges)
        if reason := self._reason_to_skip(baseline, int(trained.sum())):
            if job.updates:
                log.info("fine-tuning is left out, since %s", reason)
            return True
        if job.cross_validates and judges:
            network.set_linear(self._first_head)
        before, feed = network.snapshot(), self._feed(training, trained, judges)
        # The backbone learns through the head, and so from the images that the head knows.
        taught = np.setdiff1d(np.append(digests, self._inherited.head), digests[~trained])
        seen = self._inherited.after(head=digests, backbone=taught if job.depth else taught[:0])
        training.history.baseline = baseline or {}
        try:
            if not train(feed, lambda: self._publish(seen)):
                return False
        except FloatingPointError as error:
            log.warning("fine-tuning has diverged: %s", str(error).partition(";")[0])
            training.diverged = True
        self.tuned = bool(training.best) if judges else not training.diverged
        if not self.tuned:
            network.restore(before)
            network.set_linear(self._head)
            log.info("fine-tuning has not beaten the linear probe, which is kept")
            return True
        network.restore(training.best or training.averaged())
        if judges and feed.validation:
            self.held_out = replace(judges, outputs=training.outputs(feed.validation))
            log.info(
                "fine-tuning has beaten the linear probe, and its epoch %g is kept", training.history.best["epoch"]
            )
        if job.cross_validates and judges:
            self._refit()
        self.lineage = seen
        return True

    def _quick_probe(self, features: Tensor, rows: Indices) -> tuple[Probe, Choice]:
        probe = self._problem(features, rows)
        return probe, probe.choose(self._job.folds[rows], self._network.feature_widths[:1], _DRAFT_WORK)

    def _problem(self, features: Tensor, rows: Indices) -> Probe:
        images, strata, seen = self._job.data.training.select(rows), self._strata[rows], self._inherited.seen
        weights = np.bincount(self._strata)[strata] / np.bincount(strata)[strata]
        unseen = len(seen) > 0 and not np.isin(images.digests, seen).any()
        return Probe(self._task, features, images.labels, weights, self._prior, unseen=unseen)

    def _validated(self, images: Images, head: Linear) -> HeldOut:
        outputs, view = [], self._network.card.view
        for start in range(0, len(images), _CHUNK):
            part = np.arange(start, min(start + _CHUNK, len(images)))
            tokens = self._validation_tokens and self._validation_tokens.select(part)
            progress = self._progress("validation")
            outputs.append(head(self._extractor.features(view, images.select(part), progress, tokens=tokens)))
        return HeldOut(images, torch.cat(outputs))

    def _cross_validate(self, features: Tensor, held: list[Mask], heads: list[Linear]) -> None:
        """Images that an earlier run has tuned the backbone on are not scored."""
        images = self._job.data.training.select(self._rows)
        unseen = ~np.isin(images.digests, self._inherited.backbone)
        outputs = torch.zeros(len(features), len(self._task.names))
        for rows, head in zip(map(torch.from_numpy, held), heads, strict=True):
            outputs[rows] = head(features[rows])
        if not unseen.all():
            log.info("%d images are not scored, since the starting weights were trained on them", (~unseen).sum())
        scored, first = (mask & unseen for mask in (np.any(held, 0), held[0]))
        self.cross_validation, self._first_judges = (
            HeldOut(images.select(mask), outputs[torch.from_numpy(mask)]) if mask.any() else None
            for mask in (scored, first)
        )
        self._first_head = heads[0]

    def _record(self, held_out: HeldOut | None) -> Record | None:
        if held_out is None:
            return None
        scores = self._task.scores().add(held_out.outputs, held_out.images.labels)
        return {f"validation_{name}": value for name, value in scores.summary().items()}

    def _reason_to_skip(self, baseline: Record | None, images: int) -> str | None:
        """Without patience, the user has asked for a number of epochs."""
        recipe = self._job.recipe
        if not self._job.updates:
            return "the backbone is frozen"
        if images < self._job.plan.global_batch:
            return "too few images are left for an update"
        if recipe.patience and recipe.validation:
            if baseline is None or baseline["validation_samples"] < LEAST_JUDGES:
                return "too few images are held out to show a gain"
            if self._task.is_perfect(baseline):
                return "the linear probe makes no mistake on the images that would judge it"
        return None

    def _feed(self, training: Training, trained: Mask, judges: HeldOut | None) -> Feed:
        job, view, tokens = self._job, self._network.card.view, self._tokens
        if tokens is None:
            return training.pixel_feed(job.data.training.select(trained), judges.images if judges else None)
        for each in filter(None, (tokens, self._validation_tokens)):
            self._extractor.complete(view, each, self._progress("frozen blocks"))
        source = tokens.select(trained)
        shuffle = job.recipe.shuffle and not job.recipe.deterministic
        batches = TokenBatches(source, Augmentation(), job.plan, range(0), job.recipe.seed, shuffle)  # type: ignore[arg-type]
        validation = self._validation_tokens or (tokens.select(~trained) if judges else None)
        return Feed(lambda updates: replace(batches, updates=updates), validation)

    def _refit(self) -> None:
        """Give the head the images that were held out, too."""
        view, rows = self._network.card.view, self._rows
        if self._tokens:
            features = self._extractor.of_tokens(view, self._tokens.select(rows))
        else:
            images = self._job.data.training.select(rows)
            features = self._extractor.features(view, images, self._progress("features"), cached=False)
        self._network.set_linear(self._problem(features, rows).fit(self._choice)[0])

    def _progress(self, name: str) -> Progress:
        def report(done: int, total: int) -> None:
            self._watcher.passed(name, done, total)
            if world_group().any(self._stopping()):
                raise Stopped

        return report
