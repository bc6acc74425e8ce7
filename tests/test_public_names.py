"""The public names of the six public packages. Later versions must keep all of them."""

import json
import subprocess
import sys

PUBLIC_NAMES = {
    "treadle": """
        DimensionError Execution InputError Model Plan SyntheticData Trainer UnsupportedError batch_mean
        keep_freed_memory load
        train
    """,
    "treadle.keras": "OutfeedQueue accelerate enqueuers lower optimizers",
    "treadle.onnx": "Backend Module load save",
    "treadle.ipu": """
        ALSOptimizer GradientAccumulationReductionMethod PipelineSchedule PipelineStage RecomputationMode
        ReplicatedMetricReductionMethod config ipu_outfeed_queue ipu_strategy utils
    """,
    "treadle.vision.models": """
        CifarResNet20 CifarResNet32 CifarResNet44 CifarResNet56 CifarResNet8 ModelFactory ResNet18 ResNet34 ResNet50
        ToyModel ToyModelBn
    """,
    "popart": """
        AccumulateOuterFragmentSchedule AccumulateOuterFragmentSettings Adam AdamMode Adaptive AdaptiveMode
        AnchorReturnType AnchorReturnTypeId AutomaticLossScalingSettings BatchSerializationBatchSchedule
        BatchSerializationMethod BatchSerializationSettings BatchSerializationTransformContext Builder
        ClipNormSettings CommGroup CommGroupType ConstSGD DataFlow DataType DeviceConnectionType DeviceInfo
        DeviceManager DeviceSelectionCriterion DeviceType ExchangeStrategy ExecutionPhaseIOSchedule
        ExecutionPhaseSchedule ExecutionPhaseSettings InferenceSession InitType InputSettings InputShapeInfo
        Instrumentation MeanReductionStrategy MergeVarUpdateType Optimizer OptimizerValue OutOfMemoryException
        Patterns PatternsLevel PyStepIO PyStepIOCallback PyWeightsIO RecomputationType RecomputeType ReductionType
        ReplicatedCollectivesSettings ReplicatedStreamMode ReplicatedTensorSharding SGD SGDAccumulatorAndMomentum
        ScatterReduction SessionOptions SubgraphCopyingStrategy SyncPattern SyntheticDataMode TensorInfo
        TensorLocation TensorLocationSettings TensorStorage TileSet TrainingSession VariableRetrievalMode
        VariableSettings VirtualGraphMode WeightDecayMode defaultAiOnnxOpset getLogger packageHash popart_exception
        popart_internal_exception popart_runtime_error poplar_application_runtime_error poplar_exception
        poplar_runtime_error poplibs_exception reservedAccl1Prefix reservedAccl2Prefix reservedAccl3Prefix
        reservedAcclPrefix reservedAccumPrefix reservedDefaultScaledLearningRate0Prefix
        reservedDefaultWeightDecayScaleFactor0Prefix reservedGradientPrefix reservedLossScalingPrefix
        reservedRestoredPrefix reservedStepPrefix reservedUpdatedVarPrefix versionNumber versionString
    """,
}
SCRIPT = """
import importlib, json, sys
exported = {}
for package in map(importlib.import_module, sys.argv[1:]):
    exported[package.__name__] = sorted(name for name in package.__all__ if hasattr(package, name))
print(json.dumps(exported))
"""


def test_each_public_package_exports_exactly_its_promised_names():
    # A fresh process, so that no name exists only because another test imported a submodule.
    exported = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, *PUBLIC_NAMES]))
    assert exported == {package: names.split() for package, names in PUBLIC_NAMES.items()}
