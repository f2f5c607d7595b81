model:
  type: prototree
  depth: 6  # for 20 classes; 9 for all 200
backbone:
  network: timm/resnet18.tv_in1k
data:
  path: CUB_200_2011  # or give its folder with --data; any subset in that layout will do
  size: 224
training:
  batch_size: 30
  augment: mirror
  passes: 1
  warm_up_epochs: 8
  joint_epochs: 2
