# Images of up to 64 pixels, from pretrained weights. They are often characters, so none is mirrored.
# Not measured.
num-epochs: 8
micro-batch-size: 64
shift: 1
optimizer: adamw
learning-rate: 1.0e-3
weight-decay: 0.05
lr-warmup-params: {warmup_mode: shift}
