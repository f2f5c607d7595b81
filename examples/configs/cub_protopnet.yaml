model:
  type: protopnet
backbone:
  network: timm/resnet18.tv_in1k
data:
  path: CUB_200_2011  # or give its folder with --data; any subset in that layout will do
  size: 224
training:
  batch_size: 30
  augment: mirror
  passes: 1
  warm_up_epochs: 3
  joint_epochs: 4
  head_epochs: 5
