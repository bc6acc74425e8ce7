# Grey images of up to 64 pixels, such as MNIST. They are often characters, so none is mirrored.
# Measured.
model-name: cifar_resnet8
num-epochs: 5
micro-batch-size: 64
shift: 1
norm-layer: {name: custom_batch_norm, momentum: 0.9}
optimizer: muon
learning-rate: 0.01
weight-decay: 0.1
label-smoothing: 0.1
lr-warmup-params: {warmup_mode: shift, warmup_epochs: 0.25}
