"""A draft at half the resolution, the linear probe, and fine-tuning. Each leaves a model in the run directory.

The first two are not in checkpoints. A resumed run repeats them, from the feature cache if that is still there.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from treadle.engine import cluster
from treadle.vision.data.augment import Augmentation
from treadle.vision.data.dataset import Images
from treadle.vision.data.decoders import Decoders
from treadle.vision.data.identity import digests
from treadle.vision.data.sampling import UNSCORED, Indices, balanced_order, folds_of
from treadle.vision.history import Record
from treadle.vision.job import FOLDS, Job
from treadle.vision.lineage import Digests, Lineage
from treadle.vision.networks.card import Card
from treadle.vision.networks.network import Linear, Network
from treadle.vision.train import Feed, Training, Watcher
from treadle.vision.transfer import views
from treadle.vision.transfer.features import Extractor, Progress
from treadle.vision.transfer.probe import Choice, Mask, Probe
from treadle.vision.transfer.tokens import TokenBatches, Tokens, transformer_for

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
    digests: Digests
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
        inherited: Lineage,
        threads: Decoders,
        watcher: Watcher,
        publish: Callable[[Lineage], None],
        stopping: Callable[[], bool],
    ) -> None:
        self._job, self._network, self._cards, self._inherited = job, network, cards, inherited
        self._threads, self._watcher, self._publish, self._stopping = threads, watcher, publish, stopping
        self._task, self._extractor = network.task, Extractor(job, network, threads)
        self._strata = network.task.strata(job.data.training.labels)
        self._order = balanced_order(self._strata, job.recipe.seed)
        head = network.linear()
        self._prior = Linear(*(x.detach().float().cpu().clone() for x in head)) if head and network.continued else None
        self._tokens: Tokens | None = None
        self._validation_tokens: Tokens | None = None
        self.held_out: HeldOut | None = None
        self.tuned = False

    def draft(self, *, publishes: bool) -> None:
        """Make the first model, and choose how images are resized."""
        job, network, started = self._job, self._network, time.monotonic()
        rows = self._order[: draft_images(job)]
        drafts = [views.draft(card, network) for card in self._cards]
        if len(drafts) == 1 and (not publishes or (drafts == self._cards and len(rows) == len(self._order) <= 100)):
            return
        images = job.data.training.select(rows)
        found = digests(images, self._threads)

        def late(done: int) -> bool:
            return done >= 2 * len(self._task.names) and time.monotonic() - started > _DRAFT_SECONDS

        choices = list[float]()
        for card in drafts:
            progress = self._progress("first model" if publishes and not choices else "resizing")
            features = torch.empty(0)
            if publishes and not choices:
                features = self._extractor.features(card.view, images, found, progress, enough=late)
                probe, choice = self._quick_probe(features, rows[: len(features)], found[: len(features)])
                network.card = card
                network.set_linear(probe.fit(choice)[0])
                self._publish(self._inherited.after(found[: len(features)]))
            if len(drafts) > 1:
                if len(features) < len(rows):
                    features = self._extractor.features(card.view, images, found, progress)
                    choice = self._quick_probe(features, rows, found)[1]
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
        self._digests = digests(training.select(rows), self._threads)
        tokens = self._tokens and self._tokens.select(rows)
        features = self._extractor.features(
            view, training.select(rows), self._digests, self._progress("features"), tokens=tokens
        )
        probe, folds = self._problem(features, rows, self._digests)
        self._choice = probe.choose(folds, network.feature_widths, _PROBE_WORK)
        held = [folds == fold for fold in np.unique(folds[folds != UNSCORED])] if job.cross_validates else []
        self._head, *others = probe.fit(self._choice, held)
        network.set_linear(self._head)
        if publishes:
            self._publish(self._inherited.after(self._digests))
        if validation:
            self.held_out = self._validated(validation, self._head)
        elif held:
            self._cross_validated(features, held, others)
        return self._record(self.held_out)

    def fine_tune(self, training: Training, train: Callable[[Feed, Callable[[], None]], bool]) -> bool:
        """Train on from the probe, and leave the better model in the network. Return False if stopped before."""
        job, network = self._job, self._network
        trained, judges = np.ones(len(job.data.training), bool), self.held_out
        if job.cross_validates and judges:
            trained[self._rows[self._first_fold]] = False
            judges = self._first_judges
        baseline = self._record(judges)
        if reason := self._reason_to_skip(baseline, int(trained.sum())):
            if job.updates:
                log.info("fine-tuning is left out, since %s", reason)
            return True
        if job.cross_validates and judges:
            network.set_linear(self._first_head)
        before, feed = network.snapshot(), self._feed(training, trained, judges)
        seen = self._inherited.after(self._all_digests, tuned=self._all_digests[trained] if job.depth else None)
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
        self._seen = seen
        return True

    @property
    def lineage(self) -> Lineage:
        """Of the model that is now in the network."""
        seen = self._seen if self.tuned else self._inherited.after(self._digests)
        if self._job.cross_validates and self.held_out:
            return replace(seen, held_out=self.held_out.digests, outputs=self.held_out.outputs.numpy())
        return seen

    def _quick_probe(self, features: Tensor, rows: Indices, found: Digests) -> tuple[Probe, Choice]:
        probe, folds = self._problem(features, rows, found)
        return probe, probe.choose(folds, self._network.feature_widths[:1], _DRAFT_WORK)

    def _problem(self, features: Tensor, rows: Indices, found: Digests) -> tuple[Probe, Indices]:
        recipe, strata = self._job.recipe, self._strata[rows]
        weights = np.bincount(self._strata)[strata] / np.bincount(strata)[strata]
        unseen = len(self._inherited.fitted) > 0 and not np.isin(found, self._inherited.fitted).any()
        probe = Probe(self._task, features, self._job.data.training.labels[rows], weights, self._prior, unseen=unseen)
        return probe, folds_of(strata, found, recipe.folds or FOLDS, recipe.seed)

    def _validated(self, images: Images, head: Linear) -> HeldOut:
        found, outputs, view = digests(images, self._threads), [], self._network.card.view
        for start in range(0, len(images), _CHUNK):
            part = np.arange(start, min(start + _CHUNK, len(images)))
            tokens = self._validation_tokens and self._validation_tokens.select(part)
            progress = self._progress("validation")
            outputs.append(
                head(self._extractor.features(view, images.select(part), found[part], progress, tokens=tokens))
            )
        return HeldOut(images, found, torch.cat(outputs))

    def _cross_validated(self, features: Tensor, held: list[Mask], heads: list[Linear]) -> None:
        """Images that an earlier run has tuned the backbone on are not scored."""
        images, unseen = self._job.data.training.select(self._rows), ~np.isin(self._digests, self._inherited.tuned)
        outputs = torch.zeros(len(features), len(self._task.names))
        for rows, head in zip(map(torch.from_numpy, held), heads, strict=True):
            outputs[rows] = head(features[rows])
        if not unseen.all():
            log.info("%d images are not scored, since the starting weights were trained on them", (~unseen).sum())
        scored, first = (mask & unseen for mask in (np.any(held, 0), held[0]))
        self.held_out, self._first_judges = (
            HeldOut(images.select(mask), self._digests[mask], outputs[torch.from_numpy(mask)]) if mask.any() else None
            for mask in (scored, first)
        )
        self._first_fold, self._first_head = first, heads[0]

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
            features = self._extractor.features(view, images, None, self._progress("features"))
        probe = self._problem(features, rows, self._digests)[0]
        self._network.set_linear(probe.fit(self._choice)[0])

    @cached_property
    def _all_digests(self) -> Digests:
        images = self._job.data.training
        return self._digests if len(self._digests) == len(images) else digests(images, self._threads)

    def _progress(self, name: str) -> Progress:
        def report(done: int, total: int) -> None:
            self._watcher.passed(name, done, total)
            if cluster.world().any(self._stopping()):
                raise Stopped

        return report
