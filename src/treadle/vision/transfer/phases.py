"""The three phases of transfer learning: a quick first model, the linear probe, and fine-tuning. Each saves a model.

The first model is a probe on a sample at half resolution. Only fine-tuning has checkpoints: a resumed run repeats the
first two phases, from the feature cache if that still exists.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.engine.distributed import world_group
from treadle.vision.data.dataset import ImageSet
from treadle.vision.data.loading.augment import Augmentation
from treadle.vision.data.loading.decode_pool import DecodePool
from treadle.vision.data.splits.lineage import Lineage, group_hashes
from treadle.vision.data.splits.sampling import NO_FOLD, Indices, balanced_order, strata
from treadle.vision.job import Job
from treadle.vision.networks.familiarity import Familiarity
from treadle.vision.networks.model_card import ModelCard
from treadle.vision.networks.network import LinearHead, Network
from treadle.vision.scoring import calibration, class_weights, metrics, thresholds
from treadle.vision.scoring.records import Record
from treadle.vision.scoring.scores import Scores
from treadle.vision.training import calibrate
from treadle.vision.training.epochs import EpochLoop, Loaders, ProgressListener
from treadle.vision.transfer import resize_modes
from treadle.vision.transfer.features import FeatureExtractor, Progress
from treadle.vision.transfer.linear_probe import Hyperparameters, LinearProbe, Mask
from treadle.vision.transfer.token_cache import (
    PATCH_FRACTIONS,
    TokenBatches,
    TokenCache,
    cacheable_transformer,
    disk_bytes,
)

log = logging.getLogger("treadle")

PROBE_IMAGES = 20_000
MIN_VALIDATION_IMAGES = 20
"""With fewer validation images, the probe and the fine-tuned model cannot be told apart."""
_FIRST_MODEL_IMAGES = 1000
_FIRST_MODEL_SECONDS = 40
_FIRST_MODEL_BUDGET, _PROBE_BUDGET = 1e8, 1e10  # Multiplications per update, for `LinearProbe.choose`.
_CHUNK = 4096
_MAX_AUDITED_OUTPUTS = 200_000
"""Up to this many images times classes, the folds' heads are cheap enough to fit just for the report's findings."""


class Stopped(BaseException):
    """Raised when the user stops the run during feature extraction, which has no checkpoint to save."""


@dataclass(frozen=True)
class HeldOut:
    """Held-out images, with the logits of a model that was not trained on them."""

    images: ImageSet
    outputs: Tensor
    thresholds: NDArray[np.float32] | None = None
    """In a multi-label cross-validation: each image's thresholds, which were tuned on the other folds."""

    def select(self, mask: Mask) -> "HeldOut | None":
        per_image = None if self.thresholds is None else self.thresholds[mask]
        return (
            HeldOut(self.images.select(mask), self.outputs[torch.from_numpy(mask)], per_image) if mask.any() else None
        )

    def tempered(self, own: float, model: float) -> "HeldOut":
        """Return outputs whose probabilities, under the temperature `model`, are what these have under `own`."""
        per_image = None if self.thresholds is None else calibration.tempered(self.thresholds, own)
        return HeldOut(self.images, self.outputs * (model / own), per_image)

    def temperature(self, card: ModelCard) -> float:
        return calibrate.temperature(card, self.outputs.numpy(), self.images.labels)

    def scores(self, card: ModelCard) -> Scores:
        return card.make_task(self.thresholds).scores().add(self.outputs.numpy(), self.images.labels)


def first_model_images(job: Job) -> int:
    return min(max(_FIRST_MODEL_IMAGES, 4 * len(job.data.class_names)), len(job.data.training), PROBE_IMAGES)


class Phases:
    """Runs the three phases. They call `save_model(lineage)` to write the network as the run's model file."""

    def __init__(
        self,
        job: Job,
        network: Network,
        cards: list[ModelCard],
        decoders: DecodePool,
        listener: ProgressListener,
        save_model: Callable[[Lineage], None],
        stopping: Callable[[], bool],
    ) -> None:
        self._job, self._network, self._cards, self._inherited = job, network, cards, job.inherited
        self._listener, self._save_model, self._stopping = listener, save_model, stopping
        self._task, self._extractor = network.task, FeatureExtractor(job, network, decoders)
        self._strata = strata(job.data.training.labels)
        self._balance = class_weights.for_training(job.recipe.class_weights, job.data)
        self._sample_order = balanced_order(self._strata, job.data.training.digests, job.recipe.seed)
        head = network.linear_head() if network.has_trained_head else None
        self._prior = LinearHead(*(x.detach().float().cpu().clone() for x in head)) if head else None
        self._tokens: TokenCache | None = None
        self._validation_tokens: TokenCache | None = None
        self._first_fold: HeldOut | None = None
        self._refitted_fold: HeldOut | None = None
        """The first fold's logits from a head like the refitted one, which has itself seen every image."""
        self._sample_features: Tensor | None = None
        """The features that the familiarity is fitted on, while the backbone is still the one that gave them."""
        self._validation_features: Tensor | None = None
        self.lineage = job.inherited
        self.held_out: HeldOut | None = None
        """The validation images, with their logits from the linear probe or, if it won, from the fine-tuned model."""
        self.cross_validation: HeldOut | None = None
        """The linear probe's out-of-fold logits."""
        self.out_of_fold: HeldOut | None = None
        """The same, also in a run that is scored on a validation set."""
        self.tuned = False

    def fit_first_model(self, *, save: bool) -> None:
        """Fit a quick head on a small sample, and choose the resize mode with the lowest cross-validated loss."""
        job, network, started = self._job, self._network, time.monotonic()
        rows = self._sample_order[: first_model_images(job)]
        small_cards = [resize_modes.half_resolution(card, network) for card in self._cards]
        probe_is_as_quick = small_cards == self._cards and len(rows) == len(self._sample_order) <= 100
        if len(small_cards) == 1 and (not save or probe_is_as_quick):
            return
        images = job.data.training.select(rows)

        def out_of_time(done: int) -> bool:
            return done >= 2 * len(self._task.names) and time.monotonic() - started > _FIRST_MODEL_SECONDS

        losses = list[float]()
        for card in small_cards:
            progress = self._progress("first model" if save and not losses else "comparing resize modes")
            features = torch.empty(0)
            if save and not losses:
                features = self._extractor.features(card.preprocessing, images, progress, stop_early=out_of_time)
                probe, choice = self._quick_probe(features, rows[: len(features)])
                network.card = card
                network.set_linear_head(probe.fit(choice)[0])
                self._save_model(self._inherited.extended(head=images.digests[: len(features)]))
            if len(small_cards) > 1:
                if len(features) < len(rows):
                    features = self._extractor.features(card.preprocessing, images, progress)
                    choice = self._quick_probe(features, rows)[1]
                losses.append(choice.validation_loss)
        network.card = self._cards[int(np.argmin(losses)) if losses else 0]

    def fit_probe(self, *, save: bool) -> Record | None:
        """Fit the linear probe, and return its scores if any images are held out."""
        job, network, preprocessing = self._job, self._network, self._network.card.preprocessing
        training, validation = job.data.training, job.data.validation
        self._probe_rows = rows = np.sort(self._sample_order[:PROBE_IMAGES])
        if job.updates and (transformer := cacheable_transformer(job, network, network.card)):
            on_disk = disk_bytes(job, network, network.card) > 0
            empty = partial(TokenCache.empty, prefix=transformer.prefix_tokens, on_disk=on_disk)
            self._tokens, self._validation_tokens = empty(training), empty(validation) if validation else None
        self.lineage = self._inherited.extended(head=training.digests[rows])
        sample, tokens = training.select(rows), self._tokens and self._tokens.select(rows)
        features = self._extractor.features(preprocessing, sample, self._progress("features"), tokens=tokens)
        probe, folds = self._make_probe(features, rows), job.folds[rows]
        self._keep_sample(features)
        self._hyperparameters = probe.choose(folds, network.feature_widths, _PROBE_BUDGET)
        scored = job.recipe.folds and job.recipe.validation
        wanted = scored or network.card.thresholds or len(rows) * len(self._task.names) <= _MAX_AUDITED_OUTPUTS
        held = [folds == fold for fold in np.unique(folds[folds != NO_FOLD]) if wanted]
        self._probe_head, *others = probe.fit(self._hyperparameters, held)
        network.set_linear_head(self._probe_head)
        if held:
            self._cross_validate(features, held, others, scored=bool(scored))
        if save:
            self._save_model(self.lineage)
        self.held_out = self._predict(validation, self._probe_head) if validation else self.cross_validation
        return self._score(self.held_out)

    def fine_tune(self, loop: EpochLoop, train: Callable[[Loaders, Callable[[], None]], bool]) -> bool:
        """Fine-tune from the probe, and leave the better of the two in the network. Return False if stopped early."""
        job, network = self._job, self._network
        digests, val_set = job.data.training.digests, self._first_fold if job.cross_validates else self.held_out
        trained = ~np.isin(digests, val_set.images.digests) if val_set else np.ones(len(digests), bool)
        baseline = self._score(val_set)
        if reason := self._reason_to_skip(baseline, int(trained.sum())):
            if job.updates:
                log.info("skipping fine-tuning, since %s", reason)
            return True
        probe_card, cuts = network.card, np.array(network.card.thresholds, np.float32)
        if job.cross_validates and val_set:
            network.set_linear_head(self._first_fold_head)
            cuts = cuts if val_set.thresholds is None else val_set.thresholds[0]
        network.card = probe_card.with_thresholds(self._smoothed(cuts))
        before, loaders = network.snapshot(), self._make_loaders(loop, trained, val_set)
        # Count the images behind an inherited head as seen by the backbone, because gradients flow through that head.
        backbone_saw = np.setdiff1d(np.append(digests, self._inherited.head), digests[~trained])
        groups_saw = np.setdiff1d(self._inherited.head_groups, group_hashes(job.data.training.select(~trained)))
        lineage = self._inherited.extended(head=digests)
        if job.tune_depth:
            lineage = lineage.extended(backbone=backbone_saw, backbone_groups=groups_saw)
        loop.state.baseline, diverged = baseline or {}, False
        try:
            if not train(loaders, lambda: self._save_model(lineage)):
                return False
        except FloatingPointError as error:
            log.warning("fine-tuning diverged: %s", error)
            diverged = True
        self.tuned = bool(loop.best) if val_set else not diverged
        if not self.tuned:
            network.restore(before)
            network.set_linear_head(self._probe_head)
            network.card = probe_card
            log.info("fine-tuning did not beat the linear probe; keeping the probe")
            return True
        network.restore(loop.best or loop.ema_snapshot())
        self._sample_features = self._validation_features = None
        if val_set and loaders.validation:
            per_image = None if val_set.thresholds is None else self._smoothed(val_set.thresholds)
            self.held_out = HeldOut(val_set.images, loop.outputs(loaders.validation), per_image)
            log.info("fine-tuning beat the linear probe; keeping epoch %g", loop.state.best["epoch"])
        if job.cross_validates and val_set:
            self._refit_head(val_set)
            network.card = probe_card
        elif self._tokens and loaders.validation and job.data.task != "single-label":
            self._try_refit(partial(loop.outputs, loaders.validation), probe_card)
        self.lineage = lineage
        return True

    def calibrate(self) -> None:
        """Give the finished model its temperature and familiarity, and scale the held-out logits to suit."""
        card, held_out = self._network.card, self.held_out
        sources = self._refitted_fold or held_out, None if self.tuned else self.out_of_fold
        source = next((each for each in sources if each and len(each.images) >= calibration.MIN_IMAGES), None)
        temperature, familiarity = source.temperature(card) if source else 1, self._fit_familiarity()
        if folds := self.cross_validation:
            self.cross_validation = folds.tempered(folds.temperature(card) if self.tuned else temperature, temperature)
        if held_out and held_out is not folds:
            self.held_out = held_out.tempered(
                held_out.temperature(card) if self._refitted_fold else temperature, temperature
            )
        elif held_out:
            self.held_out = self.cross_validation
        self._network.card = card.calibrated(temperature, familiarity)

    def _fit_familiarity(self) -> Familiarity | None:
        job, rows, width = self._job, calibrate.training_rows(self._job), self._network.feature_widths[0]
        if (features := self._sample_features) is None:
            features = self._tuned_features(job.data.training, self._tokens, rows)
        held_out = self._validation_features
        if held_out is None and (images := job.data.validation):
            held_out = self._tuned_features(images, self._validation_tokens, calibrate.validation_rows(job, images))
        training, new = features[:, :width].numpy(), None if held_out is None else held_out[:, :width].numpy()
        return world_group().from_rank_zero(lambda: Familiarity.fit(training, job.folds[rows], new))

    def _keep_sample(self, probe_features: Tensor) -> None:
        self._sample_features = probe_features[np.searchsorted(self._probe_rows, calibrate.training_rows(self._job))]

    def _tuned_features(self, images: ImageSet, tokens: TokenCache | None, rows: Indices) -> Tensor:
        preprocessing = self._network.card.preprocessing
        if tokens:
            return self._extractor.features_from_tokens(preprocessing, tokens.select(rows))
        return self._extractor.features(preprocessing, images.select(rows), self._progress("features"), cached=False)

    def _smoothed(self, cuts: NDArray[np.float32]) -> NDArray[np.float32]:
        """Move the probe's thresholds as label smoothing moves the probabilities."""
        smoothing = self._job.recipe.label_smoothing or 0
        return (cuts * (1 - smoothing) + smoothing / 2).astype(np.float32)

    def _quick_probe(self, features: Tensor, rows: Indices) -> tuple[LinearProbe, Hyperparameters]:
        probe = self._make_probe(features, rows)
        return probe, probe.choose(self._job.folds[rows], self._network.feature_widths[:1], _FIRST_MODEL_BUDGET)

    def _make_probe(self, features: Tensor, rows: Indices) -> LinearProbe:
        images, weights, seen = self._job.data.training.select(rows), self._sample_weights(rows), self._inherited.seen
        unseen = len(seen) > 0 and not self._inherited.covers(images).any()
        return LinearProbe(
            self._task,
            features,
            images.labels,
            weights,
            self._prior,
            prior_is_independent=unseen,
            balance=self._balance,
        )

    def _predict(self, images: ImageSet, head: LinearHead) -> HeldOut:
        outputs, kept, preprocessing = [], [], self._network.card.preprocessing
        sample = calibrate.validation_rows(self._job, images)
        for start in range(0, len(images), _CHUNK):
            part = np.arange(start, min(start + _CHUNK, len(images)))
            tokens = self._validation_tokens and self._validation_tokens.select(part)
            progress = self._progress("validation")
            features = self._extractor.features(preprocessing, images.select(part), progress, tokens=tokens)
            outputs.append(head(features))
            kept.append(features[torch.from_numpy(np.isin(part, sample))])
        self._validation_features = torch.cat(kept)
        return HeldOut(images, torch.cat(outputs))

    def _cross_validate(self, features: Tensor, held: list[Mask], heads: list[LinearHead], *, scored: bool) -> None:
        """Collect the out-of-fold logits, and tune any thresholds on them.

        They are not scored for the images and groups that an earlier run fine-tuned the backbone on.
        """
        images = self._job.data.training.select(self._probe_rows).for_scoring()
        unseen = ~self._inherited.in_backbone(images)
        outputs = torch.zeros(len(features), len(self._task.names))
        for rows, head in zip(map(torch.from_numpy, held), heads, strict=True):
            outputs[rows] = head(features[rows])
        in_folds, per_image = np.any(held, 0), None
        self.out_of_fold = HeldOut(images, outputs).select(in_folds & unseen)
        if self._network.card.thresholds:
            self._network.card = self._network.card.with_thresholds(self._tune_thresholds(outputs, in_folds))
        if not scored:
            return
        if self._network.card.thresholds:
            per_image = np.zeros(outputs.shape, np.float32)
            for fold in held:
                per_image[fold] = self._tune_thresholds(outputs, in_folds & ~fold)
        if not unseen.all():
            also = ", or that share a group with those" * (images.groups is not None)
            log.info("not scoring %d images that the starting weights were trained on%s", (~unseen).sum(), also)
        whole = HeldOut(images, outputs, per_image)
        self.cross_validation, self._first_fold = whole.select(in_folds & unseen), whole.select(held[0] & unseen)
        self._first_fold_head = heads[0]

    def _tune_thresholds(self, outputs: Tensor, mask: Mask) -> NDArray[np.float32]:
        """`outputs` and `mask` have an entry for each image of the probe's sample."""
        rows, weights = self._probe_rows[mask], self._sample_weights(self._probe_rows)[mask]
        return thresholds.tune(outputs.numpy()[mask], self._job.data.training.labels[rows], weights)

    def _sample_weights(self, rows: Indices) -> NDArray[np.float64]:
        """Return the number of training images that each image of a sample stands for."""
        sampled = self._strata[rows]
        return np.bincount(self._strata)[sampled] / np.bincount(sampled)[sampled]

    def _score(self, held_out: HeldOut | None) -> Record | None:
        if held_out is None:
            return None
        scores = held_out.scores(self._network.card)
        return {f"validation_{name}": value for name, value in scores.summary().items()}

    def _reason_to_skip(self, baseline: Record | None, images: int) -> str | None:
        """Return why to skip fine-tuning, or None. Without `--patience` all epochs are wanted, so ignore scores."""
        recipe = self._job.recipe
        if not self._job.updates:
            return "the backbone is frozen"
        if images < self._job.plan.global_batch:
            return "there are fewer training images than one batch"
        if recipe.patience and recipe.validation:
            if baseline is None or baseline["validation_samples"] < MIN_VALIDATION_IMAGES:
                return "there are too few validation images to measure an improvement"
            if metrics.by_name(self._job.metric).is_perfect(baseline):
                return "the linear probe already gets every validation image right"
        return None

    def _make_loaders(self, loop: EpochLoop, trained: Mask, val_set: HeldOut | None) -> Loaders:
        job, preprocessing, tokens = self._job, self._network.card.preprocessing, self._tokens
        if tokens is None:
            return loop.image_loaders(job.data.training.select(trained), val_set.images if val_set else None)
        for each in filter(None, (tokens, self._validation_tokens)):
            self._extractor.fill_token_cache(preprocessing, each, self._progress("frozen blocks"))
        source = tokens.select(trained)
        source = replace(source, images=replace(source.images, labels=self._task.encode(source.images.labels)))
        shuffle = job.recipe.shuffle and not job.recipe.deterministic
        batches = TokenBatches(source, Augmentation(), job.plan, range(0), job.recipe.seed, shuffle)  # type: ignore[arg-type]
        fold_tokens = replace(tokens, images=tokens.images.for_scoring()).select(~trained) if val_set else None
        validation_tokens = self._validation_tokens or fold_tokens
        fraction = PATCH_FRACTIONS[job.data.task]
        return Loaders(lambda updates: replace(batches, updates=updates, patch_fraction=fraction), validation_tokens)

    def _refit_head(self, fold: HeldOut | None = None) -> None:
        """Refit the head on the fine-tuned features of all images, including the `fold` that was held out."""
        training, rows = self._job.data.training, self._probe_rows
        self._keep_sample(features := self._tuned_features(training, self._tokens, rows))
        masks = [np.isin(training.digests[rows], fold.images.digests)] if fold else []
        head, *others = self._make_probe(features, rows).fit(self._hyperparameters, masks)
        self._network.set_linear_head(head)
        for mask, other in zip(masks, others, strict=True):
            self._refitted_fold = HeldOut(
                training.select(rows[mask]).for_scoring(), other(features[torch.from_numpy(mask)])
            )

    def _try_refit(self, validation_outputs: Callable[[], Tensor], probe_card: ModelCard) -> None:
        """Refit the head on whole images, and keep it if it validates better.

        Training saw only some of each image's patches. That shifts the outputs, which matters little to a softmax,
        but does to a threshold or a predicted number.
        """
        network, metric = self._network, metrics.by_name(self._job.metric)
        weights, card, before = network.snapshot(), network.card, self._score(self.held_out)
        assert self.held_out
        self._refit_head()
        network.card = probe_card
        after = self._score(refitted := HeldOut(self.held_out.images, validation_outputs()))
        if before and after and metric.sort_key(after) > metric.sort_key(before):
            self.held_out = refitted
            log.info("refitting the head on whole images improved the score")
        else:
            network.restore(weights)
            network.card = card

    def _progress(self, name: str) -> Progress:
        def report(done: int, total: int) -> None:
            self._listener.on_features(name, done, total)
            if world_group().any(self._stopping()):
                raise Stopped

        return report
