format: 1
name: photo
templates:
  - a photo of a {}
classes:
  cat: cat
threshold: 0.1
class_thresholds: {}
top_k: 2
nms: 0.7
nms_mode: class
soft_sigma: 0.5
one_label: false
tiles: "1x1"
