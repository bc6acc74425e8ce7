"""Helpers that create and run a session."""

import numpy as np

import popart


def options(replicas=1, accumulation=1, **others):
    flags = {"enableReplicatedGraphs": replicas > 1, "enableGradientAccumulation": accumulation > 1}
    return popart.SessionOptions(replicatedGraphCount=replicas, accumulationFactor=accumulation, **flags, **others)


def session_for(model, anchors, loss=None, optimizer=None, batches=1, ipus=1, patterns=None, **settings):
    """Return a session that is ready to run. `model` is a builder, bytes or a path, and `anchors` a list or a dict."""
    source = model.getModelProto() if isinstance(model, popart.Builder) else model
    flow, device = popart.DataFlow(batches, anchors), popart.DeviceManager().acquireAvailableDevice(ipus)
    if loss is None:
        session = popart.InferenceSession(source, flow, device, None, patterns, options(**settings))
    else:
        optimizer = optimizer or popart.ConstSGD(0.1)
        session = popart.TrainingSession(source, flow, loss, optimizer, device, None, patterns, options(**settings))
    session.prepareDevice()
    session.weightsFromHost()
    return session


def run(session, inputs):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return anchors


def weights_of(session, *names):
    """Download these weights."""
    arrays = [np.empty(info.shape(), info.data_type_lcase()) for info in map(session.getInfo, names)]
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(dict(zip(names, arrays, strict=True))))
    return arrays
