# Grey images of up to 64 pixels, such as MNIST. They are often characters, so none is mirrored.
# Measured.
model-name: cifar_resnet8
num-epochs: 10
micro-batch-size: 64
shift: 1
norm-layer: {name: custom_batch_norm, momentum: 0.9}
optimizer-params: {momentum: 0.9}
l2-regularization: 2.0e-4
label-smoothing: 0.1
lr-schedule-params: {initial_learning_rate: 0.0015625}
lr-warmup-params: {warmup_mode: shift}
