# Photographs, and any pretrained model without batch norms: a linear probe, then the last third is fine-tuned.
# Measured.
weights: facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056
linear-probe: true
tune-depth: 1/3
num-epochs: 4
patience: 2
micro-batch-size: 16
optimizer: adamw
learning-rate: 5.0e-5
weight-decay: 0.05
lr-warmup-params: {warmup_mode: shift}
token-cache-mib: 65536
keep-checkpoints: 2
clean-dir: true
