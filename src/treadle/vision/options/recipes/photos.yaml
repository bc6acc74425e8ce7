# Photographs, from random weights.
# Measured.
model-name: resnet18
num-epochs: 20
micro-batch-size: 32
flip: true
crop-area: 0.35
centre-crop: 0.875
norm-layer: {name: custom_batch_norm, momentum: 0.9}
optimizer-params: {momentum: 0.9}
l2-regularization: 1.0e-4
label-smoothing: 0.1
lr-schedule-params: {initial_learning_rate: 0.000390625}
lr-warmup-params: {warmup_mode: shift}
