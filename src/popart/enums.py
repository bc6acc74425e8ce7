"""PopART's enumerations."""

from enum import IntEnum
from typing import Any


def _enum(name: str, members: str) -> Any:
    return IntEnum(name, members, start=0, module=__name__)


AccumulateOuterFragmentSchedule = _enum(
    "AccumulateOuterFragmentSchedule", "Scheduler Serial OverlapCycleOptimized OverlapMemoryOptimized"
)
AdamMode = _enum("AdamMode", "Adam AdamNoBias AdaMax Lamb LambNoBias")
AdaptiveMode = _enum("AdaptiveMode", "AdaGrad RMSProp CenteredRMSProp AdaDelta")
AnchorReturnTypeId = _enum("AnchorReturnTypeId", "Final EveryN All Sum")
BatchSerializationBatchSchedule = _enum(
    "BatchSerializationBatchSchedule", "Scheduler Isomorphic OverlapOnIo OverlapOnCompute"
)
BatchSerializationMethod = _enum("BatchSerializationMethod", "UnrollDynamic UnrollStatic Loop")
BatchSerializationTransformContext = _enum("BatchSerializationTransformContext", "Fwd Bwd")
CommGroupType = _enum("CommGroupType", "All Consecutive Orthogonal Ungrouped")
DataType = _enum("DataType", "UINT8 INT8 UINT16 INT16 INT32 INT64 UINT32 UINT64 BOOL FLOAT FLOAT16 DOUBLE UNDEFINED")
DeviceConnectionType = _enum("DeviceConnectionType", "Always OnDemand Never")
DeviceSelectionCriterion = _enum("DeviceSelectionCriterion", "First Random")
DeviceType = _enum("DeviceType", "IpuModel Cpu Ipu OfflineIpu Sim")
ExchangeStrategy = _enum("ExchangeStrategy", "JustInTime OverlapInnerLoop OverlapLoops OverlapStep")
ExecutionPhaseIOSchedule = _enum("ExecutionPhaseIOSchedule", "Preload OnDemand")
ExecutionPhaseSchedule = _enum("ExecutionPhaseSchedule", "Interleaving Batch BatchClusteredIO")
InitType = _enum("InitType", "NoInit Zero")
Instrumentation = _enum("Instrumentation", "Outer Inner")
MeanReductionStrategy = _enum("MeanReductionStrategy", "Running Post")
MergeVarUpdateType = _enum("MergeVarUpdateType", "Off All AutoLoose AutoTight")
PatternsLevel = _enum("PatternsLevel", "NoPatterns Minimal Default All")
RecomputationType = _enum("RecomputationType", "NoRecompute Standard NormOnly Pipeline RecomputeAll")
RecomputeType = _enum("RecomputeType", "Undefined Checkpoint Recompute Recomputed")
ReductionType = _enum("ReductionType", "Sum Mean NoReduction")
ReplicatedStreamMode = _enum("ReplicatedStreamMode", "Replicate Broadcast")
ReplicatedTensorSharding = _enum("ReplicatedTensorSharding", "Off On")
ScatterReduction = _enum("ScatterReduction", "Sum Max Min Mul NoReduction")
SGDAccumulatorAndMomentum = _enum("SGDAccumulatorAndMomentum", "Combined Separate")
SubgraphCopyingStrategy = _enum("SubgraphCopyingStrategy", "OnEnterAndExit JustInTime")
SyncPattern = _enum("SyncPattern", "Full SinglePipeline ReplicaAndLadder")
SyntheticDataMode = _enum("SyntheticDataMode", "Off Zeros RandomNormal RandomUniform")
TensorStorage = _enum("TensorStorage", "OnChip OffChip")
TileSet = _enum("TileSet", "Compute IO")
VariableRetrievalMode = _enum("VariableRetrievalMode", "OnePerGroup AllReduceReplicas AllReplicas")
VirtualGraphMode = _enum("VirtualGraphMode", "Off Manual Auto ExecutionPhases")
WeightDecayMode = _enum("WeightDecayMode", "Decay L2Regularization")
