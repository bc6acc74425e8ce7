# Photographs on a GPU: like transfer, with a larger backbone.
# Not measured.
weights: facebook/dinov2-base@f9e44c814b77203eaa57a6bdbbd535f21ede1415
linear-probe: true
tune-depth: 1/3
num-epochs: 8
patience: 3
micro-batch-size: 32
optimizer: adamw
learning-rate: 5.0e-5
weight-decay: 0.05
lr-warmup-params: {warmup_mode: shift}
compile: "off"
keep-checkpoints: 2
clean-dir: true
