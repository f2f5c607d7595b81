model:
  type: protopool
  prototypes: 50
  slots: 5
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
  warm_up_epochs: 1
  joint_epochs: 4
  decay_every: 3
  backbone_rate: 1e-3
  head_epochs: 3
  head_rate: 3e-3
  rate: 3e-3
  sharpen_epochs: 4
