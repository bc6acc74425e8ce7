# Photographs, from a pretrained model file: all layers train at once, with no linear probe.
# Measured.
num-epochs: 12
micro-batch-size: 16
flip: true
crop-area: 0.35
mixup: 0.2
optimizer: adamw
learning-rate: 1.0e-3
weight-decay: 0.05
lr-warmup-params: {warmup_mode: shift}
