"""`SessionOptions` and the other records of settings. Each is a table of fields and their defaults."""

import copy
from enum import Enum
from typing import Any, ClassVar

from popart import enums
from popart.errors import require
from treadle.errors import did_you_mean


class Record:
    """A settings object. It takes its `FIELDS` by position or name, and rejects any other attribute."""

    FIELDS: ClassVar[dict[str, Any]]

    def __init__(self, *values: Any, **named: Any) -> None:
        if len(values) > len(self.FIELDS):
            raise TypeError(f"{type(self).__name__} takes at most {len(self.FIELDS)} values")
        given = dict(zip(self.FIELDS, values, strict=False)) | named
        for name, value in (copy.deepcopy(self.FIELDS) | given).items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.FIELDS:
            self.__getattr__(name)
        if isinstance(self.FIELDS[name], Enum):
            require(name, value, type(self.FIELDS[name]))
        vars(self)[name] = value

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{did_you_mean(name, self.FIELDS)}")


def _record(name: str, /, **fields: Any) -> Any:
    return type(name, (Record,), {"FIELDS": fields, "__module__": __name__})


CommGroup = _record("CommGroup", type=enums.CommGroupType.All, replicaGroupSize=0)
VariableSettings = _record(
    "VariableSettings", sharedVariableDomain=CommGroup(), retrievalMode=enums.VariableRetrievalMode.OnePerGroup
)
TensorLocation = _record(
    "TensorLocation",
    storage=enums.TensorStorage.OnChip,
    loadTileSet=enums.TileSet.Compute,
    storageTileSet=enums.TileSet.Compute,
    replicatedTensorSharding=enums.ReplicatedTensorSharding.Off,
    shardingDomain=CommGroup(),
)
TensorLocationSettings = _record(
    "TensorLocationSettings",
    location=TensorLocation(),
    minElementsForOffChip=2,
    minElementsForReplicatedTensorSharding=8192,
)
BatchSerializationSettings = _record(
    "BatchSerializationSettings",
    factor=0,
    concatOnVirtualGraphChange=True,
    concatOnExecutionPhaseChange=True,
    concatOnPipelineStageChange=True,
    transformContext=enums.BatchSerializationTransformContext.Fwd,
    method=enums.BatchSerializationMethod.UnrollDynamic,
    batchSchedule=enums.BatchSerializationBatchSchedule.Isomorphic,
)
ExecutionPhaseSettings = _record(
    "ExecutionPhaseSettings",
    phases=0,
    stages=2,
    weightIOSchedule=enums.ExecutionPhaseIOSchedule.Preload,
    activationIOSchedule=enums.ExecutionPhaseIOSchedule.Preload,
    optimizerStateIOSchedule=enums.ExecutionPhaseIOSchedule.OnDemand,
    accumulatorIOSchedule=enums.ExecutionPhaseIOSchedule.Preload,
    schedule=enums.ExecutionPhaseSchedule.Interleaving,
)
AccumulateOuterFragmentSettings = _record(
    "AccumulateOuterFragmentSettings", schedule=enums.AccumulateOuterFragmentSchedule.Serial, excludedVirtualGraphs=[]
)
AutomaticLossScalingSettings = _record(
    "AutomaticLossScalingSettings",
    enabled=False,
    toTrackTensors=None,
    binEdgeLocation=0.0625,
    thresholdUpperCountProportion=1e-7,
    updatePeriod=1,
)
ReplicatedCollectivesSettings = _record(
    "ReplicatedCollectivesSettings",
    prepareScheduleForMergingCollectives=False,
    mergeAllReduceCollectives=False,
    mergeReduceScatterCollectives=False,
    mergeAllGatherCollectives=False,
)

BEHAVIOUR: dict[str, Any] = {
    "enableReplicatedGraphs": False,
    "replicatedGraphCount": 1,
    "enableGradientAccumulation": False,
    "accumulationFactor": 1,
    "accumulationAndReplicationReductionType": enums.ReductionType.Sum,
    "constantWeights": True,
    "syntheticDataMode": enums.SyntheticDataMode.Off,
    "compileEngine": True,
    "groupNormStridedChannelGrouping": False,
    "automaticLossScalingSettings": AutomaticLossScalingSettings(),
    "enableFloatingPointChecks": False,
    "enableStochasticRounding": False,
    "enablePipelining": False,
    "virtualGraphMode": enums.VirtualGraphMode.Off,
    "enablePrefetchDatastreams": True,
    "enableDistributedReplicatedGraphs": False,
    "disableGradAccumulationTensorStreams": False,
    "disableOptimizerStateTensorStreams": False,
    **{
        f"{kind}TensorLocationSettings": TensorLocationSettings()
        for kind in ("accumulator", "optimizerState", "weight")
    },
    "compile": "auto",
}
_OFF = """aliasZeroCopy decomposeGradSum dotOpNames enableEngineCaching
enableEfficientOverlapIOTopoCons enableExplicitMainLoops enableInplaceAmbiguityChecking enableLoadAndOffloadRNGState
enableNonStableSoftmax enableSerializedMatmuls enableStableNorm ensureFp32LossScaleTensor explicitRecomputation
exportPoplarComputationGraph exportPoplarVertexGraph groupHostSync instrumentWithHardwareCycleCounter opxAliasChecking
opxModifyChecking rearrangeStreamsOnHost stashAllTensorsInferencePipeline useHostCopyOps useLoopCandidateCreator"""
_ON = """delayVarUpdates enableConstantFoldingOfMultipleConsumers enableFullyConnectedPass enableMergeExchange
enableOutlining enableOutliningCopyCostPruning enableSupportedDataTypeCasting enableVariablesCaching
rearrangeAnchorsOnHost scheduleNonWeightUpdateGradientConsumersEarly separateCallOpPdfs strictOpVersions"""
_TABLES = """bufferingDepthMap convolutionOptions engineOptions gclOptions lstmOptions matmulOptions
prefetchBufferingDepthMap reportOptions tensorLocationSettingsOverride"""
HINTS: dict[str, Any] = {
    **dict.fromkeys(_OFF.split(), False),
    **dict.fromkeys(_ON.split(), True),
    **{name: {} for name in _TABLES.split()},
    "accumulateOuterFragmentSettings": AccumulateOuterFragmentSettings(),
    "activationTensorLocationSettings": TensorLocationSettings(),
    "autoRecomputation": enums.RecomputationType.NoRecompute,
    "batchSerializationSettings": BatchSerializationSettings(),
    "cachePath": "session_cache",
    "compilationProgressLogger": None,
    "compilationProgressTotal": 100,
    "defaultBufferingDepth": 1,
    "defaultPrefetchBufferingDepth": 1,
    "dotChecks": set(),
    "executionPhaseSettings": ExecutionPhaseSettings(),
    "finalDotOp": 10_000,
    "firstDotOp": 0,
    "hardwareInstrumentations": {enums.Instrumentation.Outer},
    "kahnTieBreaker": "greedy",
    "logDir": "",
    "looseThresholdAtPeak": 8000,
    "meanAccumulationAndReplicationReductionStrategy": enums.MeanReductionStrategy.Post,
    "mergeVarUpdate": enums.MergeVarUpdateType.Off,
    "mergeVarUpdateMemThreshold": 1_000_000,
    "numIOTiles": 0,
    "outlineSequenceBreakCost": 10_000.0,
    "outlineThreshold": 1.0,
    "partialsTypeMatMuls": "",
    "replicatedCollectivesSettings": ReplicatedCollectivesSettings(),
    "subgraphCopyingStrategy": enums.SubgraphCopyingStrategy.OnEnterAndExit,
    "swapLimitScheduler": 1_000_000_000,
    "timeLimitScheduler": 1e9,
    "transitiveClosureOptimizationThreshold": 100_000,
    "virtualGraphSplitRatios": [],
}


class SessionOptions(Record):
    FIELDS: ClassVar[dict[str, Any]] = BEHAVIOUR | HINTS

    def enableExplicitIR(self, enable: bool) -> None:
        self.enableExplicitMainLoops = self.useHostCopyOps = self.explicitRecomputation = enable


class InputSettings:
    """Takes a `ReplicatedStreamMode`, and a `TileSet` and `ExchangeStrategy` that have no effect, in any order."""

    def __init__(
        self, *settings: Any, tileSet: Any = None, exchangeStrategy: Any = None, replicatedStreamMode: Any = None
    ) -> None:
        modes = [mode for mode in (*settings, replicatedStreamMode) if isinstance(mode, enums.ReplicatedStreamMode)]
        self._mode = modes[0] if modes else enums.ReplicatedStreamMode.Replicate

    def replicatedStreamMode(self) -> Any:
        return self._mode

    def setReplicatedStreamMode(self, mode: Any) -> None:
        self._mode = mode


class Patterns:
    """PopART's graph rewrites. Any name is accepted, in any case. Only SoftMaxGradDirect changes a result."""

    def __init__(self, level: Any = enums.PatternsLevel.Default, *, patterns: Any = None) -> None:
        level = level if patterns is None else patterns
        listed = not isinstance(level, enums.PatternsLevel)
        vars(self)["_default"] = not listed and level >= enums.PatternsLevel.Default
        vars(self)["_chosen"] = dict.fromkeys(map(str.lower, level), True) if listed else {}

    def enablePattern(self, name: str, enable: bool) -> "Patterns":
        vars(self)["_chosen"][name.lower()] = bool(enable)
        return self

    def isPatternEnabled(self, name: str) -> bool:
        return vars(self)["_chosen"].get(name.lower(), vars(self)["_default"])

    def enableRuntimeAsserts(self, enable: bool) -> "Patterns":
        return self

    def __getattr__(self, name: str) -> bool:
        if not name[:1].isupper():
            raise AttributeError(f"Patterns has no attribute {name!r}")
        return self.isPatternEnabled(name)

    def __setattr__(self, name: str, enable: bool) -> None:
        self.__getattr__(name)
        self.enablePattern(name, enable)
