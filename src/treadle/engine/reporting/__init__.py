"""Progress bars and metric loggers. They load no torch, so the command line can use them before it trains."""

from treadle.engine.reporting.loggers import (
    Csv,
    Logger,
    MetricsFile,
    Record,
    TensorBoard,
    WeightsAndBiases,
    is_installed,
)
from treadle.engine.reporting.progress import progress_bar, say, speed_text
