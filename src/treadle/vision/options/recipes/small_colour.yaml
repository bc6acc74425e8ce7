# Colour images of up to 64 pixels, such as CIFAR.
# Not measured.
model-name: cifar_resnet20
num-epochs: 15
micro-batch-size: 128
flip: true
shift: 4
norm-layer: {name: custom_batch_norm, momentum: 0.9}
optimizer: muon
learning-rate: 0.01
weight-decay: 0.1
label-smoothing: 0.1
lr-warmup-params: {warmup_mode: shift, warmup_epochs: 0.25}
