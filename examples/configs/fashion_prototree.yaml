model:
  type: prototree
  depth: 5
backbone:
  network: timm/resnet18.tv_in1k
  layer: layer2
data:
  path: /usr/share/datasets/fashion-mnist  # Debian's package; or give your copy with --data
  samples: 10000
  size: 28
  class_names: [T-shirt, trouser, pullover, dress, coat, sandal, shirt, sneaker, bag, ankle boot]
training:
  batch_size: 50
  start: random
  warm_up_epochs: 0
  joint_epochs: 5
  backbone_rate: 1e-3
  halve_at: [3, 4]
