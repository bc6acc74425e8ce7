# Pretrained models with batch norms: a linear probe, then all layers are fine-tuned on augmented images.
# Not measured.
linear-probe: true
num-epochs: 10
patience: 4
micro-batch-size: 16
flip: true
crop-area: 0.35
optimizer: adamw
learning-rate: 3.0e-4
weight-decay: 0.05
lr-warmup-params: {warmup_mode: shift}
keep-checkpoints: 2
clean-dir: true
