# Photographs with a teacher, for a pretrained student with batch norms.
# Measured.
weights: timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf
image-size: 160
tune-depth: 1/2
num-epochs: 15
micro-batch-size: 32
flip: true
crop-area: 0.35
mixup: 0.3
cutmix: 0.3
optimizer: adamw
learning-rate: 1.5e-3
head-lr-factor: 3
weight-decay: 0.05
lr-warmup-params: {warmup_mode: shift}
