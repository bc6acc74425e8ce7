# Photographs, from pretrained weights.
# Measured.
num-epochs: 8
micro-batch-size: 16
flip: true
crop-area: 0.5
optimizer: adamw
learning-rate: 3.0e-4
head-lr-factor: 10
weight-decay: 0.05
label-smoothing: 0.1
lr-warmup-params: {warmup_mode: shift}
