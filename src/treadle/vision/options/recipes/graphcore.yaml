# The defaults of Graphcore's CNN application, used under a recipe from --config-path.
# Not measured.
model-name: toy_model
num-epochs: 1
micro-batch-size: 1
norm-layer: {name: custom_batch_norm, momentum: 0.97}
precision: "16.16"
loss-scaling: 0
optimizer: sgd
optimizer-params: {momentum: 0}
lr-schedule: const
lr-schedule-params: {initial_learning_rate: 1.0e-4}
keep-checkpoints: 0
target-accuracy: 0.759
