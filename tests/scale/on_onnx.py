import numpy as np
import onnx

import popart
import treadle.onnx
from tests.oracle import micro_batches
from tests.scale.on_torch import trainer_of
from tests.scale.scenarios import rank, scenario
from treadle.engine.distributed import collectives


def graph(*, training=True):
    """Return the builder, and the names of its tensors. Each process gets different random weights."""
    builder, random = popart.Builder(), np.random.default_rng(rank())
    ops, x = builder.aiOnnx, builder.addInputTensor("DOUBLE", [3, 2, 4, 4], "x")

    def weight(name, *shape):
        return builder.addInitializedInputTensor(random.uniform(0.1, 0.5, shape), name)

    with builder.virtualGraph(0):
        convolved = ops.conv([x, weight("kernel", 3, 2, 3, 3)])
        norm = [weight(name, 3) for name in ("scale", "shift", "mean", "variance")]
        normed = ops.batchnormalization([convolved, *norm], num_outputs=5 if training else 1)[0]
        flat = ops.flatten([ops.tanh([normed])])
    with builder.virtualGraph(1):
        mixed = ops.add([flat, ops.flatten([convolved])], "mixed")
        logits = ops.matmul([mixed, weight("dense", 12, 3)])
    return builder, flat, mixed, logits


def options_for(*, pipelined, accumulation=1):
    options = popart.SessionOptions()
    options.enableReplicatedGraphs, options.replicatedGraphCount = True, 4
    options.enableGradientAccumulation, options.accumulationFactor = accumulation > 1, accumulation
    options.enablePipelining, options.virtualGraphMode = pipelined, popart.VirtualGraphMode.Manual
    options.constantWeights = False
    return options


def run(session, inputs):
    session.prepareDevice()
    session.weightsFromHost()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return anchors


@scenario(replicas=((2, 4), {"pipelined": False}), pipeline=((2, 4), {"pipelined": True}))
def popart_sessions(folder, pipelined, sharded=None, optimizer=None):
    device, random = popart.DeviceManager().createCpuDevice(), np.random.default_rng(9)
    x, y = random.normal(size=(10, 4, 4, 3, 2, 4, 4)), random.integers(3, size=(10, 4, 4, 3), dtype=np.int32)
    builder, flat, _, logits = graph()
    with builder.virtualGraph(1):
        labels = builder.addInputTensor("INT32", [3], "y")
        loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([logits]), labels])
    gradient = popart.reservedGradientPrefix()
    wanted = [loss, flat, gradient + flat, gradient + "kernel", "dense", "mean", popart.reservedAccumPrefix() + "dense"]
    optimizer = optimizer or popart.Adam(
        {"defaultEps": (1e-3, True)}, clip_norm_settings=[popart.ClipNormSettings.clipAllWeights(0.5)]
    )
    options = options_for(pipelined=pipelined, accumulation=4)
    if sharded:
        location = getattr(options, f"{sharded}TensorLocationSettings").location
        location.replicatedTensorSharding = popart.ReplicatedTensorSharding.On
    flow = popart.DataFlow(10, wanted)
    session = popart.TrainingSession(builder.getModelProto(), flow, loss, optimizer, device, userOptions=options)
    trained = run(session, {"x": x, "y": y})
    path = folder / f"popart-{pipelined}-{sharded}-{collectives.world_group().size}.onnx"
    session.modelToHost(path)

    builder, _, _, logits = graph(training=False)
    flow, options = popart.DataFlow(2, [logits]), options_for(pipelined=pipelined)
    session = popart.InferenceSession(builder.getModelProto(), flow, device, userOptions=options)
    session.resetHostWeights(path, ignoreWeightsInModelWithoutCorrespondingHostWeight=True)
    return trained, run(session, {"x": x[0, :2]})


@scenario(2)
def popart_branch_first_taken_in_a_later_update(folder):
    builder = popart.Builder()
    x, flag = builder.addInputTensor("DOUBLE", [2], "x"), builder.addInputTensor("BOOL", [], "flag")
    first, late, last = (builder.addInitializedInputTensor(np.array([1.0, 2.0]), name) for name in ("a", "b", "c"))
    with builder.virtualGraph(0):
        y = builder.aiOnnx.mul([x, first])
    with builder.virtualGraph(1):
        branches = [builder.createSubgraphBuilder() for _ in range(2)]
        for branch, factor in zip(branches, (last, late), strict=True):
            branch.addOutputTensor(branch.aiOnnx.mul([y, factor]))
        loss = builder.aiGraphcore.l1loss(builder.aiOnnx.logical_if([flag], 1, *branches), 1)
    options = options_for(pipelined=True, accumulation=4)
    options.replicatedGraphCount = 1
    flow, device = popart.DataFlow(3, [loss, first, late, last]), popart.DeviceManager().createCpuDevice()
    optimizer = popart.ConstSGD(0.01, 0.5)
    session = popart.TrainingSession(builder.getModelProto(), flow, loss, optimizer, device, userOptions=options)
    return run(session, {"x": np.ones((3, 4, 2)), "flag": np.arange(12).reshape(3, 4) > 5})


@scenario(sync_batch_norm=((4,), {"norm_group": 2}), pipeline=((2,), {"stages": 2}))
def onnx_module(folder, **plan):
    builder, _, _, logits = graph(training=False)
    builder.addOutputTensor(logits)
    proto = onnx.load_from_string(builder.getModelProto())
    del proto.graph.value_info[:]
    for value in (proto.graph.input[0], proto.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_param = "samples"
    module = treadle.onnx.load(proto).train()
    outfeed = trainer_of(module, **plan).run(micro_batches([3] * 20))
    return dict(module.state_dict()), outfeed
