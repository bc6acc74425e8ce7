# ImageNet with LARS, with the hyperparameters of Graphcore's resnet50_mlperf_pod16_lars.
# Not measured.
dataset: imagenet
model-name: resnet50
image-size: 224
num-epochs: 38
micro-batch-size: 18
num-replicas: 16
global-batch-size: 3456
dbn-replica-group-size: 2
flip: true
crop-area: 0.05
crop-cover: 0.1
centre-crop: 0.875
norm-layer: {name: custom_batch_norm, momentum: 0.9}
optimizer: lars
optimizer-params: {momentum: 0.9, weight_decay: 5.0e-5, eeta: 0.001}
l2-regularization: 5.0e-5
label-smoothing: 0.1
lr-schedule: polynomial
lr-schedule-params:
  {initial_learning_rate: 0.003045455, epochs_to_total_decay: 36, power: 2, end_learning_rate_ratio: 9.32836e-6}
lr-warmup-params: {warmup_mode: shift, warmup_epochs: 2}
target-accuracy: 0.759
