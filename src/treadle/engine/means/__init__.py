"""Gives a loss that divides by a count of its own the whole batch's result, however the batch is cut."""

from treadle.engine.means.densities import Densities, with_densities
from treadle.engine.means.intercept import MeanInterceptor, SafeDivide
from treadle.engine.means.losses import batch_mean
from treadle.engine.means.pooled_scores import PooledScores
from treadle.engine.means.pooling import Report, on_host
