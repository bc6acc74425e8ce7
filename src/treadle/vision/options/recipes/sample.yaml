# The Fashion-MNIST sample that ships with treadle: a first result in under a minute.
# Measured.
model-name: cifar_resnet8
num-epochs: 6
micro-batch-size: 64
norm-layer: {name: custom_batch_norm, momentum: 0.9}
optimizer-params: {momentum: 0.9}
l2-regularization: 5.0e-4
label-smoothing: 0.1
lr-schedule-params: {initial_learning_rate: 0.0015625}
lr-warmup-params: {warmup_mode: shift}
