# Photographs with a teacher, for a pretrained student without batch norms.
# Not measured.
num-epochs: 12
micro-batch-size: 32
flip: true
crop-area: 0.35
mixup: 0.3
cutmix: 0.3
optimizer: adamw
learning-rate: 5.0e-5
head-lr-factor: 20
weight-decay: 0.05
lr-warmup-params: {warmup_mode: shift}
