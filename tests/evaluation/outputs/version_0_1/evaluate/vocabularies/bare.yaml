format: 1
name: bare
templates:
  - '{}'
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
