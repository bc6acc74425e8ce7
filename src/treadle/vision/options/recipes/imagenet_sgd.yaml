# ImageNet with SGD, with the hyperparameters of Graphcore's resnet50_mlperf_pod16_bs20.
# Not measured.
dataset: imagenet
model-name: resnet50
image-size: 224
num-epochs: 40
micro-batch-size: 20
num-replicas: 16
global-batch-size: 1920
dbn-replica-group-size: 2
flip: true
crop-area: 0.05
crop-cover: 0.1
centre-crop: 0.875
norm-layer: {name: custom_batch_norm, momentum: 0.9}
optimizer-params: {momentum: 0.9}
l2-regularization: 2.5e-5
label-smoothing: 0.1
lr-schedule: polynomial
lr-schedule-params:
  {initial_learning_rate: 0.001991319444444, epochs_to_total_decay: 39, power: 2, end_learning_rate_ratio: 2.18e-5}
lr-warmup-params: {warmup_mode: shift, warmup_epochs: 5}
target-accuracy: 0.759
