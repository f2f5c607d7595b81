model:
  type: pipnet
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
  pretraining_epochs: 1
  epochs: 4
  head_epochs: 0
  frozen_epochs: 0
  backbone_rate: 2e-3
