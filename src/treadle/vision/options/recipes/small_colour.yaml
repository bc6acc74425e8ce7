# Colour images of up to 64 pixels, such as CIFAR.
# Not measured.
model-name: cifar_resnet20
num-epochs: 30
micro-batch-size: 128
flip: true
shift: 4
norm-layer: {name: custom_batch_norm, momentum: 0.9}
optimizer-params: {momentum: 0.9}
l2-regularization: 5.0e-4
label-smoothing: 0.1
lr-schedule-params: {initial_learning_rate: 0.00078125}
lr-warmup-params: {warmup_mode: shift}
