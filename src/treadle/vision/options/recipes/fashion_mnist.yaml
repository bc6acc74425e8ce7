# All of Fashion-MNIST.
# Measured.
dataset: fashion_mnist
model-name: small_cnn
num-epochs: 6
micro-batch-size: 256
flip: true
norm-layer: {name: custom_batch_norm, momentum: 0.9}
optimizer: muon
learning-rate: 0.01
weight-decay: 0.1
label-smoothing: 0.1
lr-warmup-params: {warmup_mode: shift, warmup_epochs: 0.25}
