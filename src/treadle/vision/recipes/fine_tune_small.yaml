# Images of up to 64 pixels, from pretrained weights. They are often characters, so none is mirrored.
# Not measured.
num-epochs: 8
micro-batch-size: 64
shift: 1
optimizer: adamw
learning-rate: 3.0e-4
head-lr-factor: 10
weight-decay: 0.05
label-smoothing: 0.1
lr-warmup-params: {warmup_mode: shift}
